//! What `gradhive join` learns from Slurm, when `srun` has started it.

use gradhive_core::{Error, Result, count, quoted};
use gradhive_rendezvous::internal::{Allotment, Network, visible_gpus};
use gradhive_rpc::proto::RoleCount;

/// One of the tasks that an `srun` starts. Each task is a slot.
#[derive(Clone, Copy, Debug)]
pub struct SlurmTask {
    /// Its number among all the tasks.
    pub rank: u32,
    tasks: u32,
    nodes: u32,
    cores: u32,
    has_own_gpus: bool,
}

fn number(name: &str) -> Result<Option<u32>> {
    let parse = |value: String| {
        value.parse().map_err(|_| {
            Error::input(format!(
                "{name} is {}, which is no number; leave it to Slurm",
                quoted(&value)
            ))
        })
    };
    std::env::var(name).ok().map(parse).transpose()
}

/// Whether the task sees only a part of its node's GPUs, as with `--gpus-per-task` or `--gpu-bind`.
fn has_own_gpus() -> Result<bool> {
    let on_node = number("SLURM_GPUS_ON_NODE")?.unwrap_or(0) as usize;
    // Only `sbatch` and `salloc` set this one.
    Ok(std::env::var_os("SLURM_GPUS_PER_TASK").is_some() || visible_gpus()?.len() < on_node)
}

impl SlurmTask {
    /// This process's task. A batch script is none, although it has `SLURM_PROCID` and
    /// `SLURM_NTASKS`. So the counts come from the variables of the step, which only `srun` sets.
    pub fn from_env() -> Result<Option<Self>> {
        let Some((rank, tasks)) = number("SLURM_PROCID")?.zip(number("SLURM_STEP_NUM_TASKS")?)
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            rank,
            tasks,
            nodes: number("SLURM_STEP_NUM_NODES")?.unwrap_or(1),
            cores: number("SLURM_CPUS_PER_TASK")?.unwrap_or(1),
            has_own_gpus: has_own_gpus()?,
        }))
    }

    /// The tasks that `roles` leaves over each run `procs_per_host` workers.
    pub fn num_workers(self, roles: &[RoleCount], procs_per_host: u32) -> Result<u32> {
        let others = roles.iter().fold(0, |sum: u32, role| sum.saturating_add(role.count));
        match self.tasks.saturating_sub(others) {
            0 => Err(Error::input(format!(
                "srun started {}, and --roles takes {others}, so none is left for a worker; raise --ntasks",
                count(self.tasks, "task")
            ))),
            left => Ok(left.saturating_mul(procs_per_host)),
        }
    }

    /// Tasks on other nodes would wait in vain for one that listens on loopback.
    pub fn check_network(self, network: &Network) -> Result<()> {
        if self.nodes > 1 && network.ip.is_loopback() {
            return Err(Error::input(format!(
                "srun's tasks are on {} nodes, so they can't meet on loopback; give --interface auto or an interface's name, and --tls-dir",
                self.nodes
            )));
        }
        Ok(())
    }

    pub fn allotment(self) -> Allotment {
        Allotment {
            cores: Some(self.cores),
            task_with_own_gpus: self.has_own_gpus.then_some(self.rank),
        }
    }
}
