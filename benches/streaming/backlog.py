"""Training from a topic that has all its records already, beside training on them as a file."""

from pathlib import Path
from statistics import median

from runs import HERE, header, row, spread

from .stage import Stage, Topic


def run(stage: Stage, data: Path, rounds: int) -> None:
    speeds: dict[str, list[float]] = {
        "A JSON Lines file": [],
        "A topic": [],
        "A watched folder": [],
    }
    with stage.broker():
        topic = Topic("backlog")
        topic.send(data.open("rb"))
        topic.flush()
        sources = [
            [f"--training-data={data}"],
            [topic.flag],
            [f"--training-data={data}", "--watch"],
        ]
        for number in range(rounds):
            for kind, (own, source) in enumerate(zip(speeds.values(), sources)):
                with stage.job(f"backlog-{number}-{kind}", HERE / "ctr.toml", *source) as job:
                    own.append(job.speed_until(topic.sent))
    print(header("From", "Records a second", "Of the file's"))
    for name, own in speeds.items():
        print(
            row(
                name,
                spread(own, ",.0f"),
                f"{median(own) / median(speeds['A JSON Lines file']):.0%}",
            )
        )
