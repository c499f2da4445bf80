//! The compiled half of `gradhive.rendezvous`.

use std::path::PathBuf;
use std::time::Duration;

use gradhive_rendezvous::{Error, Group, Join, Rendezvous};
use pyo3::prelude::*;

use crate::errors::raised;

/// The keywords of `gradhive.rendezvous.join`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    num_workers: u32,
    roles: Vec<(String, u32)>,
    job_dir: Option<PathBuf>,
    master_addr: Option<String>,
    role: Option<String>,
    rank: Option<u32>,
    interface: Option<String>,
    advertise_addr: Option<String>,
    tls_dir: Option<PathBuf>,
    allow_plaintext: bool,
    connect_timeout: f64,
    silence_timeout: f64,
}

fn span(seconds: f64) -> PyResult<Duration> {
    let span = Duration::try_from_secs_f64(seconds.min(1e9)).ok().filter(|_| !seconds.is_nan());
    span.ok_or_else(|| raised(format!("{seconds} is no timeout; give seconds, from 0")))
}

/// Runs Python's signal handlers, and leaves what one raises for [`waiting`].
fn is_interrupted() -> bool {
    Python::attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err())
}

fn waiting<T: Send>(py: Python, wait: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    py.detach(wait).map_err(|error| PyErr::take(py).unwrap_or_else(|| raised(error)))
}

/// Role, index, rank, host and port.
type Member = (String, u32, Option<u32>, String, u16);

#[pyclass(frozen)]
pub(crate) struct Link(Rendezvous);

#[pymethods]
impl Link {
    #[staticmethod]
    fn current(py: Python) -> PyResult<Self> {
        waiting(py, Rendezvous::current).map(|link| Self(link.interrupted_by(is_interrupted)))
    }

    #[staticmethod]
    fn join(py: Python, given: Options) -> PyResult<Self> {
        let mut join = Join::new(given.num_workers)
            .connect_timeout(span(given.connect_timeout)?)
            .silence_timeout(span(given.silence_timeout)?)
            .interrupted_by(is_interrupted);
        join = given.roles.iter().fold(join, |join, (role, count)| join.roles(role, *count));
        join = given.job_dir.into_iter().fold(join, Join::job_dir);
        join = given.master_addr.as_deref().into_iter().fold(join, Join::master_addr);
        join = given.role.as_deref().into_iter().fold(join, Join::role);
        join = given.rank.into_iter().fold(join, Join::rank);
        join = given.interface.as_deref().into_iter().fold(join, Join::interface);
        join = given.advertise_addr.as_deref().into_iter().fold(join, Join::advertise_addr);
        join = given.tls_dir.into_iter().fold(join, Join::tls_dir);
        if given.allow_plaintext {
            join = join.allow_plaintext();
        }
        waiting(py, || join.meet()).map(Self)
    }

    /// This copy's place among the members, the attempt, and the members.
    fn roll(&self) -> (Option<usize>, u32, Vec<Member>) {
        let members = self.0.members().iter();
        let place = members.clone().position(|member| member == self.0.me());
        let members =
            members.cloned().map(|one| (one.role, one.index, one.rank, one.host, one.port));
        (place, self.0.attempt(), members.collect())
    }

    fn all_gather(
        &self,
        py: Python,
        everyone: bool,
        name: &str,
        value: &[u8],
        timeout: f64,
    ) -> PyResult<Vec<Vec<u8>>> {
        let (group, timeout) =
            (if everyone { Group::Everyone } else { Group::Workers }, span(timeout)?);
        waiting(py, || self.0.all_gather(group, name, value, Some(timeout)))
    }

    fn put(&self, py: Python, key: &str, value: &[u8]) -> PyResult<()> {
        waiting(py, || self.0.put(key, value))
    }

    fn wait(&self, py: Python, key: &str, timeout: f64) -> PyResult<Vec<u8>> {
        let timeout = span(timeout)?;
        waiting(py, || self.0.wait(key, Some(timeout)))
    }

    fn part(&self, py: Python, failure: Option<String>) -> PyResult<()> {
        waiting(py, || self.0.part(failure))
    }
}
