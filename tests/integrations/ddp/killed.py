"""It ends the launch, so it has one of its own."""

import os
import signal

import pytest

from snugfit import LostProcessError
from tests.integrations.ddp.common import model_for
from tests.integrations.ddp.trainer import build


def test_the_others_notice(tmp_path, shared_folder, fail_in_last_process):
    # torchrun would end the others, which on another machine it cannot.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    trainer = build(model_for("bert", "tag"), "tag", tmp_path)
    fail_in_last_process(
        [None], lambda: trainer.state.global_step and os.kill(os.getpid(), signal.SIGKILL)
    )
    with pytest.raises(LostProcessError) as raised:
        trainer.train()
    (shared_folder / "error").write_text(str(raised.value))
