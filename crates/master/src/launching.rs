//! Shows the launcher's processes to the coordinator, and starts and ends them as it commands.

use std::convert::Infallible;
use std::time::Duration;

use gradhive_control::{Action, Event, ProcessCommand};
use gradhive_core::{Result, Role, Stage};
use gradhive_launch::Launcher;
use gradhive_storage::store::Fence;

use crate::master::Master;

const INTERVAL: Duration = Duration::from_millis(50);
/// Servers are started in one pass and workers in the next, and the third finds nothing left to do.
const PASSES: usize = 3;

/// Returns only if a process can't be started.
pub(crate) async fn keep_launching(
    master: &Master,
    launcher: &mut dyn Launcher,
) -> Result<Infallible> {
    loop {
        for _ in 0..PASSES {
            if !reconcile(master, launcher)? {
                break;
            }
        }
        launcher.note_servers(master.read(|coordinator| coordinator.servers_in_use()));
        if let Ok(exit) = tokio::time::timeout(INTERVAL, launcher.next_exit()).await {
            master.notify(Event::Exited(exit));
        }
    }
}

/// True if there was anything to do.
fn reconcile(master: &Master, launcher: &mut dyn Launcher) -> Result<bool> {
    let mut commands = Vec::new();
    let _ = master.handle_watching(Event::Launched(launcher.members()), |action| {
        if let Action::Process(role, command) = *action {
            commands.push((role, command));
        }
    });
    for &(role, command) in &commands {
        // A master that has been superseded must leave its successor's processes alone.
        master.lease.check()?;
        match command {
            ProcessCommand::Start => launcher.start(role)?,
            ProcessCommand::Terminate => launcher.terminate(role),
            ProcessCommand::Kill => launcher.kill(role),
        }
    }
    Ok(!commands.is_empty())
}

/// Withdraws the workers that are waiting for a machine, since one might take the place that the next
/// master's pod needs.
pub(crate) async fn withdraw_waiting_workers(launcher: &mut dyn Launcher) {
    let waiting = |launcher: &dyn Launcher| {
        let unplaced =
            launcher.members().into_iter().filter(|(_, own)| own.stage == Stage::Unplaced);
        Vec::from_iter(
            unplaced.map(|(role, _)| role).filter(|role| matches!(role, Role::Worker(_))),
        )
    };
    waiting(launcher).into_iter().for_each(|role| launcher.kill(role));
    let withdrawn = async {
        while !waiting(launcher).is_empty() {
            launcher.next_exit().await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(2), withdrawn).await;
}
