"""Budgets, meters, the cost model, the plan, and running pieces inside it."""
