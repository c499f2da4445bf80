//! Jobs on a real Kubernetes cluster. `make test-cluster` provides it, and the images.

mod bad_input;
mod copies;
mod elastic;
mod lifecycle;
mod security;
mod serving;
mod space;
mod two_nodes;

/// It runs until it is stopped, and leaves the cores to other tests.
const ENDLESS: &str = "--num-epochs 1000000 --worker-resource-limit cpu=100m";
