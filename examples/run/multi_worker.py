"""An ordinary TensorFlow script: a linear regression under MultiWorkerMirroredStrategy.

gradhive run --num-workers 2 -- python examples/run/multi_worker.py
"""

import tensorflow as tf


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.extended.worker_devices[0].split("/task:")[1].split("/")[0]
    inputs = tf.random.stateless_normal([256, 4], seed=[int(rank), 0])
    targets = inputs @ tf.constant([[1.0], [-2.0], [3.0], [0.5]]) + float(rank)
    with strategy.scope():
        mean = tf.VariableAggregation.MEAN
        weights = tf.Variable(tf.zeros([4, 1]), aggregation=mean)
        bias = tf.Variable(0.0, aggregation=mean)

    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(inputs @ weights + bias - targets))
        for variable, gradient in zip([weights, bias], tape.gradient(loss, [weights, bias])):
            variable.assign_sub(0.1 * gradient)
        return loss

    train = tf.function(lambda: strategy.run(step))
    for _ in range(100):
        loss = train()
    # The ranks' targets are offset by their numbers, so the bias ends near the mean rank.
    print(f"loss {float(loss):.4f}, bias {float(bias.numpy()):.4f}")


if __name__ == "__main__":
    main()
