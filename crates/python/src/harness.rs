//! What is behind `gradhive.testing.Cluster`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use gradhive_harness::{Launcher, Outcome, Result, Role, Status};
use pyo3::prelude::*;
use serde_json::json;

use crate::errors::raised;

/// Empty once it is closed.
#[pyclass]
pub(crate) struct Cluster(Option<gradhive_harness::Cluster>);

fn role(name: &str) -> Result<Role> {
    Ok(Role::from_name(name)
        .ok_or_else(|| format!("{name:?} is no role; give \"master\", \"ps-N\" or \"worker-N\""))?)
}

fn span(seconds: f64) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(seconds)?)
}

impl Cluster {
    fn with<T: Send>(
        &self,
        py: Python,
        act: impl FnOnce(&gradhive_harness::Cluster) -> Result<T> + Send,
    ) -> PyResult<T> {
        let cluster = self.0.as_ref().ok_or_else(|| raised("the cluster is closed"))?;
        py.detach(|| act(cluster)).map_err(raised)
    }
}

#[pymethods]
impl Cluster {
    #[new]
    fn start(
        py: Python,
        args: Vec<OsString>,
        counts: (u32, u32),
        launcher: &str,
        folders: (PathBuf, Option<PathBuf>),
        seconds: (f64, f64),
    ) -> PyResult<Self> {
        let start = || {
            let launcher = match launcher {
                "manual" => Launcher::Manual,
                "relaunching" => Launcher::Relaunching,
                "train" => Launcher::Train,
                other => {
                    let known = ["manual", "relaunching", "train"];
                    return Err(gradhive_core::unknown_name("launcher", other, known).into());
                }
            };
            let job = gradhive_harness::Cluster::builder().args(args).launcher(launcher);
            let job = job.workers(counts.0).servers(counts.1).programs(folders.0);
            let job = job.silence_timeout(span(seconds.0)?).patience(span(seconds.1)?);
            folders.1.into_iter().fold(job, |job, folder| job.job_dir(folder)).start()
        };
        Ok(Self(Some(py.detach(start).map_err(raised)?)))
    }

    fn close(&mut self, py: Python) {
        py.detach(|| drop(self.0.take()));
    }

    fn job_dir(&self, py: Python) -> PyResult<PathBuf> {
        self.with(py, |cluster| Ok(cluster.job_dir().to_owned()))
    }

    fn logs(&self, py: Python) -> PyResult<String> {
        self.with(py, |cluster| Ok(cluster.logs()))
    }

    fn pid(&self, py: Python, name: &str) -> PyResult<Option<u32>> {
        self.with(py, |cluster| Ok(cluster.pid(role(name)?)))
    }

    fn has_ended(&self, py: Python) -> PyResult<bool> {
        self.with(py, |cluster| Ok(cluster.has_ended()))
    }

    fn status(&self, py: Python) -> PyResult<Option<String>> {
        let as_json = |status: Status| {
            json!({
                "activity": status.activity,
                "model_version": status.model_version,
                "records_trained": status.records_trained,
                "records_total": status.records_total,
                "checkpoint_version": status.checkpoint_version,
                "recoveries": status.recoveries,
                "shard_copies": status.shard_copies,
                "members": Vec::from_iter(status.members.iter().map(|role| role.name())),
            })
        };
        self.with(py, |cluster| Ok(cluster.status().map(|status| as_json(status).to_string())))
    }

    /// All but the export as JSON, and the export.
    fn wait(&self, py: Python) -> PyResult<(String, BTreeMap<String, Vec<u8>>)> {
        let outcome: Outcome = self.with(py, |cluster| cluster.wait())?;
        let rest = json!({
            "exit_code": outcome.exit_code,
            "cause": outcome.cause,
            "model_version": outcome.model_version,
            "records_trained": outcome.records_trained,
            "metrics": outcome.metrics,
            "recoveries": outcome.recoveries,
        });
        Ok((rest.to_string(), outcome.export))
    }

    /// Calls the harness's method of that name. False if it needed a process that wasn't running.
    fn act(&self, py: Python, action: &str, name: &str) -> PyResult<bool> {
        self.with(py, |cluster| {
            let role = role(name)?;
            match action {
                "kill" => return Ok(cluster.kill(role)),
                "terminate" => return Ok(cluster.terminate(role)),
                "freeze" => return Ok(cluster.freeze(role)),
                "thaw" => return Ok(cluster.thaw(role)),
                "restart" => cluster.restart(role)?,
                "drop_packets" => cluster.drop_packets(role)?,
                "cut" => cluster.cut(role)?,
                "heal" => cluster.heal(role),
                other => unreachable!("the package has no action {other}"),
            }
            Ok(true)
        })
    }

    fn cut_link(&self, py: Python, one: &str, other: &str) -> PyResult<()> {
        self.with(py, |cluster| cluster.cut_link(role(one)?, role(other)?))
    }

    fn heal_link(&self, py: Python, one: &str, other: &str) -> PyResult<()> {
        self.with(py, |cluster| {
            cluster.heal_link(role(one)?, role(other)?);
            Ok(())
        })
    }

    fn delay(&self, py: Python, name: &str, seconds: f64) -> PyResult<()> {
        self.with(py, |cluster| cluster.delay(role(name)?, span(seconds)?))
    }

    fn restart_all(&self, py: Python) -> PyResult<()> {
        self.with(py, |cluster| cluster.restart_all())
    }

    fn scale(&self, py: Python, workers: u32, servers: u32) -> PyResult<()> {
        self.with(py, |cluster| cluster.scale(workers, servers))
    }
}
