"""Does the rate that find-lr suggests score as well as the best of three usual ones?"""

import argparse
import tempfile
from pathlib import Path

import snugfit
from benchmarks.workloads import MINILM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--rates", nargs="+", default=["suggested", "2e-5", "5e-5", "1e-4"])
    args = parser.parse_args()
    train, test = (args.data / f"tweet_emotion/{name}.csv" for name in ("train", "test"))
    for name in args.rates:
        rate = snugfit.find_lr(train, model=args.model).suggestion if name == "suggested" else name
        with tempfile.TemporaryDirectory() as out:
            snugfit.train(train, model=args.model, out=out, lr=rate, valid_size=0)
            print(
                f"{name} ({rate}): macro-F1 {snugfit.evaluate(out, test).macro_f1:.1%}", flush=True
            )


if __name__ == "__main__":
    main()
