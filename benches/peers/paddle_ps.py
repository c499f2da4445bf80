"""PaddlePaddle's asynchronous C++ parameter server, by train_from_dataset. Started by bench.py.

It can't run the workload's optimizer, so compare its AUC with care:

- Its servers have no Adagrad for dense weights, so the MLP uses Adam.
- A row's step divides by the accumulator as it was before that step, so that must start above zero.
- As by Paddle's default, a trainer merges about 12 steps' gradients into one push. With `--merge 1`
  it sends each as soon as it can, which is slower but learns more from the first samples.
"""

import builtins
import itertools
import os
import signal
import threading
import time
from pathlib import Path
from queue import Queue
from urllib.parse import urlparse

import numpy as np
import paddle
import paddle.nn.functional as F
import workloads as wl
from job import Job, measure, report
from paddle import static
from paddle.base.core import LoDTensor
from paddle.distributed import fleet
from paddle.nn.initializer import Assign, XavierUniform
from paddle.static import Variable

BATCH, WIDTH = wl.BATCH["ctr"], wl.WIDTH["ctr"]
# The accumulators' start. Paddle multiplies row gradients by the number of ids pushed.
G0 = 100.0
# One for each step of the C++ loop.
losses: Queue[float] = Queue(maxsize=2)
steps_done = itertools.count(1)


def join(job: Job) -> None:
    servers = [f"127.0.0.1:{26000 + i}" for i in range(job.ps)]
    trainers = [f"127.0.0.1:{27000 + i}" for i in range(job.workers)]
    os.environ.update(
        TRAINING_ROLE="PSERVER" if job.role == "ps" else "TRAINER",
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(servers),
        PADDLE_TRAINER_ENDPOINTS=",".join(trainers),
        PADDLE_TRAINERS_NUM=str(job.workers),
        PADDLE_TRAINER_ID=str(job.index),
        POD_IP="127.0.0.1",
        PADDLE_PORT=(servers if job.role == "ps" else trainers)[job.index].split(":")[1],
    )
    if "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        # AVX2; Paddle's old MKL would pick generic code.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    paddle.enable_static()
    fleet.init()


def unique(ids: LoDTensor) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids and each id's place among them, by one sort of (id, position) pairs."""
    pairs = np.array(ids).ravel() << 32 | np.arange(BATCH * wl.FIELDS)
    pairs.sort()
    ascending, inverse = pairs >> 32, np.empty_like(pairs)
    first = np.concatenate(([True], ascending[1:] != ascending[:-1]))
    inverse[pairs & 0xFFFFFFFF] = first.cumsum() - 1
    return ascending[first, None], inverse


def lookup(ids: Variable) -> Variable:
    """Paddle's client allocates for every id that it pushes, so it gets only distinct ones."""
    distinct, inverse = (
        ids.block.create_var(dtype="int64", shape=s, stop_gradient=True) for s in ([-1, 1], [-1])
    )
    static.py_func(unique, ids, [distinct, inverse])
    rows = static.nn.sparse_embedding(
        distinct, [wl.table_rows("ctr") + 1, WIDTH], param_attr="table"
    )
    return paddle.gather(rows, inverse).reshape([BATCH, wl.FIELDS * WIDTH])


def deepfm(rows: Variable, x: Variable) -> Variable:
    """Products with constants stand in for Paddle's slow slices, sums and broadcasts."""

    def constant(value: np.ndarray) -> Variable:
        attr = paddle.ParamAttr(initializer=Assign(value.astype(np.float32)), trainable=False)
        return static.create_parameter(value.shape, "float32", attr=attr)

    def weights(*shape: int, fan_in: int | None = None) -> Variable:
        return static.create_parameter(shape, "float32", default_initializer=XavierUniform(fan_in))

    def bias(size: int) -> Variable:
        return ones @ static.create_parameter([1, size], "float32", is_bias=True)

    in_vector = np.arange(WIDTH)[:, None] > 0  # Paddle keeps the first-order weight in column 0
    in_vectors, ones = np.tile(in_vector, (wl.FIELDS, 1)), constant(np.ones((BATCH, 1)))
    summed = rows @ constant(np.tile(np.eye(WIDTH), (wl.FIELDS, 1)))
    second = summed.square() @ constant(0.5 * in_vector) - rows.square() @ constant(
        0.5 * in_vectors
    )
    inputs = wl.FIELDS * wl.DIM + wl.DENSE
    masked = weights(len(in_vectors), 256, fan_in=inputs) * constant(np.tile(in_vectors, 256))
    hidden = F.relu(rows @ masked + x @ weights(wl.DENSE, 256, fan_in=inputs) + bias(256))
    hidden = F.relu(hidden @ weights(256, 128) + bias(128))
    return summed @ constant(~in_vector) + second + hidden @ weights(128, 1) + bias(1)


def minimize(job: Job, loss: Variable) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    table = strategy.sparse_table_configs.add()
    table.table_name, table.table_class = "table", "MemorySparseTable"
    table.shard_num = job.ps  # the default makes 1,000 thread-pool tasks of each pull and push
    for rule in (table.accessor.embed_sgd_param, table.accessor.embedx_sgd_param):
        # An accumulator for each value; SparseAdaGradSGDRule is row-wise.
        rule.name = "StdAdaGradSGDRule"
        rule.adagrad.learning_rate = wl.ADAGRAD_LR / G0**0.5  # the rule multiplies it by sqrt(G0)
        rule.adagrad.initial_g2sum, rule.adagrad.initial_range = G0, wl.TABLE_INIT
    fleet.distributed_optimizer(paddle.optimizer.Adam(wl.ADAM_LR), strategy).minimize(loss)
    flags = {"bthread_concurrency": 4, "pserver_sparse_merge_thread": job.ps}
    flags["pserver_max_async_call_num"] = max(13, 4 * job.merge)
    for kind in ("sparse", "dense"):
        # 1 waits for a second step.
        flags[f"pserver_push_{kind}_merge_limit"] = job.merge if job.merge > 1 else 0
        # Each wake-up sorts all that waits.
        flags[f"pserver_async_push_{kind}_interval_ms"] = 10 * job.merge
    description = fleet.fleet._runtime_handle.ps_desc_builder.ps_desc
    description.init_gflags = " ".join(f"--{name}={value}" for name, value in flags.items())


def text_file(job: Job) -> Path:
    """This trainer's batches in Paddle's slot format, written once. Id 0 would mean padding."""
    target = wl.DATA / f"ctr-train-{job.index}-of-{job.workers}.slots"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        line = f"{wl.FIELDS}{' %d' * wl.FIELDS} {wl.DENSE}{' %.4f' * wl.DENSE} 1 %d\n"
        with partial.open("w") as out:
            for batch in wl.load("ctr", "train")[job.index :: job.workers]:
                values = np.column_stack([batch["ids"] + 1, batch["x"], batch["y"]])
                out.write(line * BATCH % tuple(values.ravel().tolist()))
        partial.rename(target)
    return target


def hand_over(job: Job, loss: LoDTensor) -> None:
    """Halts the C++ loop in its last step, since a pass during the evaluation would crash."""
    losses.put(np.array(loss).item())
    if next(steps_done) == job.minibatches // job.workers:
        threading.Event().wait()


def barrier(job: Job, name: str) -> None:
    Path(f"{name}-{job.index}").touch()
    while len(list(Path().glob(f"{name}-*"))) < job.workers:
        time.sleep(0.005)


def work(job: Job, slots: list[Variable], logits: Variable, program: static.Program) -> None:
    executor, forward = static.Executor(paddle.CPUPlace()), program._prune([logits.name])
    executor.run(static.default_startup_program())
    fleet.init_worker()
    dataset = paddle.distributed.InMemoryDataset()
    dataset.init(batch_size=BATCH, thread_num=1, use_var=slots, pipe_command="cat")
    dataset.set_filelist([str(text_file(job))])
    dataset.load_into_memory()

    def train() -> None:
        while True:
            executor.train_from_dataset(program, dataset)

    def predict(record: np.void) -> np.ndarray:
        feed = {"ids": record["ids"].reshape(-1, 1).astype(np.int64) + 1, "x": record["x"]}
        return executor.run(forward, feed, [logits.name])[0].ravel()

    barrier(job, "loaded")
    threading.Thread(target=train, daemon=True).start()
    measure(job, lambda: (BATCH, losses.get()), barrier=lambda: barrier(job, "started"))
    if job.index == 0:
        report(final=wl.evaluate("ctr", predict))


def main() -> None:
    job = Job.from_argv()
    wl.DATA = wl.DATA.resolve()
    os.chdir(Path(urlparse(job.rendezvous).path).parent)  # Paddle leaves logs in the working folder
    builtins.print = lambda *_, **__: None  # its chatter would mix with the reports
    report(version=paddle.__version__)
    join(job)
    ids, x, y = (
        static.data("ids", [-1, 1], "int64"),
        static.data("x", [-1, wl.DENSE]),
        static.data("y", [-1, 1]),
    )
    logits = deepfm(lookup(ids), x)
    loss = F.binary_cross_entropy_with_logits(logits, y)
    static.py_func(lambda value: hand_over(job, value), loss, None)
    minimize(job, loss)
    if job.role == "ps":
        fleet.init_server()
        fleet.run_server()
    else:
        work(job, [ids, x, y], logits, loss.block.program)
    signal.pause()


if __name__ == "__main__":
    main()
