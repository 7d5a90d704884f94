"""1.6 million tweets, in a notebook that may be cut off. Each `# %%` starts a cell.

The file is laid out as Sentiment140's: six quoted columns, no header, Latin-1, sorted by label.
Without one, this makes up a small file. After a cut, run the cells again: the run goes on.

    python examples/million_tweets.py [FILE]
"""

# %%
import csv
import random
import sys
from pathlib import Path

import snugfit

# On Colab, put both on the mounted Drive, which outlives the machine.
data, out = Path("runs/tweets.csv"), Path("runs/tweets")
options = {"model": "distilbert/distilroberta-base", "text": 5, "label": 0, "max_length": 144}

if __name__ == "__main__" and sys.argv[1:] and sys.argv[1].endswith(".csv"):
    data = Path(sys.argv[1])
elif not data.exists():
    data.parent.mkdir(exist_ok=True)
    moods, draw = {0: ["awful", "sad", "broken"], 4: ["lovely", "fun", "great"]}, random.Random(0)
    with data.open("w", encoding="latin-1", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            [label, n, "Mon Apr 06", "NO_QUERY", f"user{n}", f"day {n} was {draw.choice(words)}"]
            for label, words in moods.items()
            for n in range(300)
        )

# %% Does it fit, and how long will it take?
forecast = snugfit.plan(data, epochs=1, **options)
print(f"Fits: {forecast.fits}. About {forecast.seconds / 60:.0f} minutes.")

# %% A checkpoint is taken every five minutes, and before the time limit.
run = snugfit.train(data, out=out, epochs=1, valid_every=5000, time_limit="3h", **options)
print("Finished." if run.finished else f"Stopped at step {run.step}. Run this cell again.")
run  # noqa: B018 (a notebook shows the report)

# %% The folder predicts whether or not the run is finished.
print(snugfit.load(out).predict(["what a lovely day"])[0].label)
