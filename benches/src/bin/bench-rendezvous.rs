//! How long 64 ranks take to meet: from the start of the first process until the last has passed a barrier.

use std::process::{Command, Stdio};

use gradhive_benches::now;
use gradhive_harness::Result;
use gradhive_rendezvous::{Group, Rendezvous};

const RANKS: usize = 64;
const ROUNDS: usize = 7;

/// Starts `gradhive` once with each of `lines`, around this program.
fn seconds_to_meet(lines: &[String]) -> Result<f64> {
    let (own, scratch, start) = (std::env::current_exe()?, tempfile::tempdir()?, now());
    let spawn = |line: &String| {
        let mut command = Command::new(own.with_file_name("gradhive"));
        command
            .args(line.split(' '))
            .arg(format!("--num-workers={RANKS}"))
            .arg("--job-dir")
            .arg(scratch.path());
        command
            .arg("--")
            .arg(&own)
            .arg("copy")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
    };
    let mut times = Vec::new();
    for child in lines.iter().map(spawn).collect::<std::io::Result<Vec<_>>>()? {
        let output = child.wait_with_output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into_owned().into());
        }
        let text = String::from_utf8(output.stdout)?;
        times.extend(text.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()));
    }
    assert_eq!(times.len(), RANKS);
    Ok(times.into_iter().fold(start, f64::max) - start)
}

fn main() -> Result<()> {
    if std::env::args().nth(1).is_some() {
        Rendezvous::current()?.barrier(Group::Workers, "start", None)?;
        println!("{}", now());
        return Ok(());
    }
    let joins = Vec::from_iter((0..RANKS).map(|rank| format!("join --rank {rank}")));
    for (name, lines) in [("run", vec!["run".to_owned()]), ("join", joins)] {
        let mut times = (0..ROUNDS).map(|_| seconds_to_meet(&lines)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        println!(
            "{RANKS} ranks under {name}: median {:.2} s, worst of {ROUNDS} {:.2} s",
            times[ROUNDS / 2],
            times[ROUNDS - 1]
        );
    }
    Ok(())
}
