//! `gradhive serve`: answers requests for predictions, over HTTP and gRPC on one port.
//!
//! A request passes through these modules in order:
//!
//! 1. `connections` accepts its connection, and closes that if the client is too slow.
//! 2. `front` finds its `route`, checks its token, and has `bodies` read it within the limits.
//! 3. `api` parses it, in whichever of the three protocols it has.
//! 4. `service` admits it or refuses it, and applies the job's feature transforms.
//! 5. `models` queues it, joins it with others, and has a scorer run the model.
//!
//! Internal to gradhive: nothing here is a stable API.

mod api;
mod bodies;
mod connections;
mod front;
mod metrics;
mod models;
mod options;
mod refusal;
mod route;
mod service;
mod tls;

use std::path::PathBuf;
use std::sync::Arc;

#[cfg(feature = "fuzz")]
pub use api::fuzzing;
use front::Front;
use gradhive_core::{Error, Result};
use gradhive_process::{Signals, say};
use gradhive_score::Program;
use gradhive_storage::Saved;
use models::Loader;
pub use options::Options;
use service::Service;

/// Serves the model in `folder` until a signal comes. `find_program` says which code may score a model.
pub fn run(
    folder: PathBuf,
    options: Options,
    find_program: impl Fn(&Saved) -> Result<Program> + Send + 'static,
) -> Result<()> {
    let (token, tls) =
        (options.token()?, options.tls_dir.as_deref().map(tls::acceptor).transpose()?);
    // Reading a request takes far less time than scoring it, and more threads would only displace the workers.
    let runtime = gradhive_process::runtime(options.workers().div_ceil(2))?;
    let service = Arc::new(Service::new(options));
    let served = runtime.block_on(async {
        let mut signals = Signals::new()?;
        let (listener, addr) = connections::listen(service.options.addr())?;
        say(&format!("listening at {}://{addr}", if tls.is_some() { "https" } else { "http" }));
        if token.is_none() && !addr.ip().is_loopback() {
            say("warning: GRADHIVE_TOKEN is not set, so anyone who can reach this port can use the model");
        }
        let (failed, failure) = tokio::sync::oneshot::channel();
        let loader = Loader::new(folder, service.models.clone(), Box::new(find_program));
        std::thread::spawn(move || failed.send(loader.run()));

        let front = Arc::new(Front::new(service.clone(), token));
        let mut outcome = Ok(());
        let until = async {
            tokio::select! {
                _ = signals.next() => say("finishing the requests that have begun"),
                error = failure => outcome = Err(error.unwrap_or_else(Error::failed)),
            }
        };
        let open = connections::accept(listener, (front, tls), until).await;
        service.stop();
        tokio::select! {
            () = open.close(outcome.is_ok()) => outcome,
            // Whoever sends a second signal won't wait.
            signal = signals.next() => Err(signal),
        }
    });
    service.models.end();
    runtime.shutdown_background();
    gradhive_process::flush_log();
    served
}
