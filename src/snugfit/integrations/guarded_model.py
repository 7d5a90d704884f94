"""A user's model under a budget, with the parts that Guard and Trainer share to run it."""

import torch

from snugfit.engine.budget import Budget
from snugfit.engine.devices import find_device
from snugfit.errors import InputError
from snugfit.integrations import user_model, wrappers
from snugfit.integrations.model_contexts import ModelContexts
from snugfit.integrations.model_memory import ModelMemory
from snugfit.integrations.replicas import Replicas
from snugfit.integrations.step_gradients import StepGradients
from snugfit.integrations.work_planner import WorkPlanner


class GuardedModel:
    def __init__(
        self,
        model: torch.nn.Module,
        ram: str | int | None,
        vram: str | int | None,
        replicas: Replicas,
    ) -> None:
        self.model = model = wrappers.plain_model(model)
        self.replicas = replicas
        user_model.refuse_sparse_attention(model)
        devices = {str(parameter.device) for parameter in model.parameters()}
        if len(devices) != 1:
            raise InputError(f"snugfit needs a model with weights on one device, not on {devices}.")
        self.budget = budget = Budget(find_device(devices.pop()), ram=ram, vram=vram)
        self.device = budget.device.torch
        self.memory = ModelMemory(model, budget)
        self.contexts = ModelContexts(model, budget, self.memory, replicas)
        self.gradients = StepGradients(model, budget, self.memory, replicas)
        self.planner = WorkPlanner(model, budget, self.memory, self.contexts, self.gradients)
