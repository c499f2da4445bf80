"""Write the made-up click log of a small shop, for the tutorial. It needs only Python itself.

`clicks.csv` has two weeks, and `next_day.csv` has the day that follows. Each row is one item that
was shown to one user.
"""

import csv
import io
import math
import random
from datetime import datetime, timedelta
from pathlib import Path

USERS, ITEMS, ROWS_A_DAY = 1500, 300, 10_000
CATEGORIES = ["books", "games", "garden", "kitchen", "music", "sport"]
COLUMNS = "time request_id user_id item_id category device position price seconds_on_page clicked"
FIRST_DAY = datetime(2026, 3, 1)


class Shop:
    """Users who each have a favourite category, and items that each have a price and an appeal."""

    def __init__(self) -> None:
        # Only `random()` is sure to give the same numbers in every version of Python.
        self.random = random.Random(1).random
        self.users = [(self.below(len(CATEGORIES)), self.spread(0.5)) for _ in range(USERS)]
        self.items = [(math.exp(3 + self.spread(1)), self.spread(0.6)) for _ in range(ITEMS)]

    def below(self, count: int) -> int:
        return int(count * self.random())

    def spread(self, deviation: float) -> float:
        return deviation * 2 * (self.random() + self.random() + self.random() - 1.5)

    def row(self, number: int) -> list[object]:
        time = FIRST_DAY + timedelta(seconds=86_400 * number // ROWS_A_DAY)
        user, item, position = self.below(USERS), self.below(ITEMS), 1 + self.below(8)
        (favourite, eagerness), (price, appeal) = self.users[user], self.items[item]
        category, device = item % len(CATEGORIES), "phone" if self.random() < 0.7 else "desktop"
        logit = eagerness + appeal + 2.5 * (category == favourite) + 0.3 * (device == "desktop")
        logit -= 0.6 * math.log(position) + 0.4 * math.log(price)
        clicked = self.random() < 1 / (1 + math.exp(-logit))
        return [
            time.isoformat(" "),
            f"{self.below(16**12):012x}",
            f"u{user}",
            f"i{item}",
            CATEGORIES[category],
            device,
            position,
            f"{price:.2f}" if self.random() > 0.02 else "",
            5 + self.below(120) if clicked else 0,
            int(clicked),
        ]


def main() -> None:
    shop = Shop()
    for name, days in [("clicks.csv", range(14)), ("next_day.csv", range(14, 15))]:
        numbers = range(days.start * ROWS_A_DAY, days.stop * ROWS_A_DAY)
        rows: list[list[object]] = [[*COLUMNS.split()], *map(shop.row, numbers)]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        file, contents = Path(name), text.getvalue().encode()
        if file.exists() and file.read_bytes() != contents:
            raise SystemExit(
                f"error: {name} is here already, with other data; work in another folder"
            )
        file.write_bytes(contents)
        print(f"wrote {len(numbers):,} rows to {name}")


if __name__ == "__main__":
    main()
