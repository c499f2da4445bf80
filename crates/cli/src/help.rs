//! `--help` in groups and with examples, and shell completions.

use clap::CommandFactory;

use crate::Command;

const GROUPS: [(&str, &[&str]); 3] = [
    ("Train and use models", &["train", "evaluate", "predict", "recommend", "serve", "inspect"]),
    ("Watch and change a job", &["status", "dashboard", "logs", "scale", "publish", "stop"]),
    ("Run other programs, and set up", &["run", "join", "zoo", "certs", "completions"]),
];

/// Each is what follows `gradhive COMMAND`.
const EXAMPLES: [(&str, &[&str]); 16] = [
    (
        "train",
        &[
            "job.toml --num-workers 4 --tensorboard",
            "--model-def lr --training-data clicks.csv --label clicked",
        ],
    ),
    ("evaluate", &["--model jobs/clicks --validation-data tomorrow.csv"]),
    ("predict", &["--model jobs/clicks --prediction-data new.csv --output p.csv"]),
    ("recommend", &["--model jobs/next --prediction-data events.csv --top 10 --output top.csv"]),
    ("serve", &["--model jobs/clicks --port 8080 --follow"]),
    ("inspect", &["clicks.csv --head 3"]),
    ("status", &["jobs/clicks --watch", "clicks --namespace team --json"]),
    ("dashboard", &["jobs/clicks", "clicks --namespace team"]),
    ("logs", &["jobs/clicks --role worker --id 0 --follow"]),
    ("scale", &["jobs/clicks --num-workers 8 --num-ps-pods 4"]),
    ("publish", &["jobs/clicks --checkpoint 52000", "jobs/clicks --resume"]),
    ("stop", &["jobs/clicks"]),
    ("run", &["--num-workers 4 -- python train.py --epochs 3"]),
    (
        "join",
        &[
            "--job-dir /nfs/j --num-workers 4 --rank 2 -- python train.py",
            "--job-dir /nfs/j --num-workers 4 --train -- job.toml",
        ],
    ),
    ("zoo", &["init mine --lang python", "check mine"]),
    (
        "completions",
        &[
            "bash > ~/.local/share/bash-completion/completions/gradhive",
            "zsh > ~/.zfunc/_gradhive",
            "fish > ~/.config/fish/completions/gradhive.fish",
        ],
    ),
];

pub fn command() -> clap::Command {
    let mut root = Command::command();
    let mut overview = "{about}\nUsage: gradhive COMMAND, or gradhive COMMAND --help\n".to_owned();
    for (heading, names) in GROUPS {
        overview += &format!("{heading}:\n");
        for command in names.iter().filter_map(|name| root.find_subcommand(name)) {
            let about = command.get_about().unwrap_or_default();
            overview += &format!("  {:<12} {about}\n", command.get_name());
        }
    }
    overview += "Examples:\n  gradhive train job.toml --job-dir jobs/clicks --num-workers 4\n";
    for (name, examples) in EXAMPLES {
        let lines = examples.iter().map(|example| format!("\n  gradhive {name} {example}"));
        root = root.mut_subcommand(name, |command| {
            command.after_help(format!("Examples:{}", String::from_iter(lines)))
        });
    }
    // Its required flags would run past the screen's edge.
    let root = root.mut_subcommand("predict", |predict| {
        predict.override_usage("gradhive predict --model DIR --prediction-data PATHS --output FILE")
    });
    root.help_template(overview)
}

pub fn completions(shell: clap_complete::Shell) -> String {
    // The generator would offer a hidden command.
    let shown =
        Vec::from_iter(command().get_subcommands().filter(|inner| !inner.is_hide_set()).cloned());
    let mut root =
        clap::Command::new("gradhive").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut root, "gradhive", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_a_group_and_every_example_parses() {
        for inner in command().get_subcommands().filter(|inner| !inner.is_hide_set()) {
            assert!(GROUPS.iter().any(|(_, names)| names.contains(&inner.get_name())), "{inner}");
        }
        for (name, examples) in EXAMPLES {
            for example in examples {
                let words = ["gradhive", name]
                    .into_iter()
                    .chain(example.split(' ').take_while(|&word| word != ">"));
                let args = gradhive_core::settings::normalize_args(words.map(Into::into));
                command().try_get_matches_from(args).unwrap();
            }
        }
    }
}
