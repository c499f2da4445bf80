# The image of pipeline.py. In a folder with the wheel and examples/fashion_mnist.toml:
#   docker build --file path/to/this/Dockerfile --tag IMAGE .
FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends dataset-fashion-mnist && \
    rm -rf /var/lib/apt/lists
COPY gradhive-*.whl /tmp/
RUN pip install --no-cache-dir "$(ls /tmp/gradhive-*.whl)[kubeflow]"
COPY fashion_mnist.toml /jobs/
