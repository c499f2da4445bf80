"""XGBoost on several processes. Rank 0 passes its tracker's address through the key-value store.

gradhive run --num-workers 2 -- python examples/run/boosting.py
"""

import numpy as np
import xgboost
from xgboost.tracker import RabitTracker

import gradhive.rendezvous


def main() -> None:
    meeting = gradhive.rendezvous.current()
    me = meeting.me
    if me.rank == 0:
        tracker = RabitTracker(meeting.world_size, host_ip=me.host, port=me.port, sortby="task")
        tracker.start()
        meeting.put("tracker", tracker.worker_args())

    inputs = np.random.default_rng(me.index).normal(size=(500, 4))
    targets = inputs[:, 0] + me.index
    tracker_args = meeting.wait("tracker")
    with xgboost.collective.CommunicatorContext(**tracker_args, dmlc_task_id=f"{me.index:05}"):
        model = xgboost.train({"max_depth": 3, "nthread": 1}, xgboost.DMatrix(inputs, targets), 20)
    # The ranks' targets are offset by their numbers, so this is near the mean rank.
    unseen = np.random.default_rng(1000).normal(size=(5000, 4))
    print(f"bias {model.inplace_predict(unseen).mean():.4f}")
    if me.rank == 0:
        tracker.wait_for()


if __name__ == "__main__":
    main()
