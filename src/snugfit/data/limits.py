"""How large input may be. Each is far above real use, and keeps a wrong file from filling RAM."""

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 16_000_000
COLUMNS = 20_000
NESTING = 100
LABELS = 50_000
LABEL_CHARACTERS = 1_000
