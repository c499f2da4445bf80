//! Parses a command line. A command that takes a job's hundred flags gives its help by topic.

use std::ffi::OsString;

use clap::{Arg, Command};
use gradhive_core::settings::normalize_args;
use gradhive_core::unknown_name;

/// What plain `--help` shows: each flag's heading, name and words.
const COMMON: [(&str, &str, &str); 10] = [
    ("What to train", "model_def", "Such as deepfm; see `gradhive zoo list`"),
    ("What to train", "training_data", "Files, folders, globs or s3:// URLs"),
    ("What to train", "validation_data", "The same, to evaluate on"),
    ("What to train", "label", "The column to predict"),
    ("What to train", "num_epochs", "Passes over the data [default: 1]"),
    ("Where", "job_dir", "Its folder; a job there is resumed"),
    ("Where", "num_workers", "Worker processes [default: 1]"),
    ("Where", "num_ps_pods", "Server processes [default: 1]"),
    ("Where", "launcher", "local, kubernetes or none"),
    ("Where", "tensorboard", "Run TensorBoard beside the job"),
];
const ALL: &str = "all";

/// Parses this process's command line, in either spelling. Exits with status 2 if it is wrong.
pub fn parse_args<T: clap::Parser>() -> T {
    parse_args_as(T::command())
}

/// The same, by a `command` that is `T`'s with other help.
pub fn parse_args_as<T: clap::Parser>(mut command: Command) -> T {
    let args = normalize_args(std::env::args_os());
    if let Some((job_command, topic)) = job_help_request(&command, &args) {
        let shown = help_on(job_command, topic).map(|mut help| drop(help.print_help()));
        std::process::exit(shown.map_or_else(
            |error| {
                crate::say(&format!("error: {error}"));
                error.exit_code().into()
            },
            |()| 0,
        ));
    }
    let matches = command.try_get_matches_from_mut(args);
    let parsed = matches.and_then(|mut matches| T::from_arg_matches_mut(&mut matches));
    parsed.unwrap_or_else(|error| error.format(&mut command).exit())
}

/// The command whose help `args` ask for, if it takes a job's flags, and the topic.
fn job_help_request<'a>(
    root: &Command,
    args: &'a [OsString],
) -> Option<(Command, Option<&'a str>)> {
    let words = args.iter().skip(1).map(|arg| arg.to_str().unwrap_or_default());
    let mut words = words.take_while(|&word| word != "--").peekable();
    let (mut command, mut name) = (root, root.get_name().to_owned());
    let is_help_command = words.next_if(|&word| word == "help" && root.has_subcommands()).is_some();
    while let Some(inner) = words.peek().and_then(|word| command.find_subcommand(word)) {
        (command, name) = (inner, format!("{name} {}", words.next()?));
    }
    command.get_arguments().find(|arg| arg.get_id() == "grads_to_wait")?;
    let is_help = |word: &&str| matches!(*word, "-h" | "--help") || word.starts_with("--help=");
    let attached =
        if is_help_command { None } else { words.find(is_help)?.strip_prefix("--help=") };
    let next = words.next().filter(|word| word.chars().all(|c| c.is_ascii_alphabetic()));
    Some((command.clone().bin_name(name), attached.or(next)))
}

fn help_on(command: Command, topic: Option<&str>) -> gradhive_core::Result<Command> {
    let topic_of = |arg: &Arg| arg.get_help_heading().unwrap_or("Job").to_lowercase();
    let mut topics = Vec::new();
    for topic in command.get_arguments().map(topic_of).chain([ALL.to_owned()]) {
        topics.extend((!topics.contains(&topic)).then_some(topic));
    }
    let name = command.get_bin_name().unwrap_or_default().to_owned();
    let command =
        command.disable_help_flag(true).override_usage(format!("{name} [JOB.toml] [FLAGS]"));
    match topic.map(str::to_lowercase) {
        None => {
            topics.sort();
            let more = format!("More flags: {name} --help TOPIC, one of {}", topics.join(", "));
            let end = command.get_after_help().map_or(more.clone(), |end| format!("{end}\n{more}"));
            Ok(command.disable_version_flag(true).mut_args(as_common).after_help(end))
        }
        Some(topic) if topic == ALL => Ok(command),
        Some(topic) if topics.contains(&topic) => Ok(command
            .help_template("{all-args}")
            .disable_version_flag(true)
            .mut_args(|arg| if topic_of(&arg) == topic { arg } else { arg.hide(true) })),
        Some(topic) => Err(unknown_name("topic", &topic, topics)),
    }
}

fn as_common(arg: Arg) -> Arg {
    match COMMON.iter().enumerate().find(|(_, (_, id, _))| arg.get_id() == id) {
        Some((place, &(heading, _, words))) => {
            arg.help_heading(heading).help(words).display_order(place).hide_possible_values(true)
        }
        None => arg.hide(true),
    }
}
