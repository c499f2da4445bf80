//! Parses a command line. A command with many flags gives its help by topic.

use std::collections::BTreeSet;
use std::ffi::OsString;

use clap::{Arg, Command};
use gradhive_core::settings::normalize_args;
use gradhive_core::unknown_name;

/// What plain `--help` shows of a job's flags, in fewer words.
const COMMON: [(&str, &str); 10] = [
    ("model_def", "Such as deepfm; see `gradhive zoo list`"),
    ("training_data", "Files, folders, globs, or s3:// or hdfs:// URLs"),
    ("validation_data", "The same, to evaluate on"),
    ("label", "The column to predict"),
    ("num_epochs", "Passes over the data [default: 1]"),
    ("job_dir", "Its folder; a job there is resumed"),
    ("num_workers", "Worker processes [default: 1]"),
    ("num_ps_pods", "Server processes [default: 1]"),
    ("launcher", "local, kubernetes or none"),
    ("tensorboard", "Run TensorBoard beside the job"),
];
/// A command with more arguments gives its help by topic.
const MOST_SHOWN: usize = 10;
const ALL: &str = "all";

/// Parses this process's command line, in either spelling. Exits with status 2 if it is wrong.
pub fn parse_args<T: clap::Parser>() -> T {
    parse_args_as(T::command())
}

/// The same, by a `command` that is `T`'s with other help.
pub fn parse_args_as<T: clap::Parser>(mut command: Command) -> T {
    let args = normalize_args(std::env::args_os());
    if let Some((asked, topic)) = long_help_request(&command, &args) {
        let shown = help_on(asked, topic).map(|mut help| drop(help.print_help()));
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

/// The command whose help `args` ask for, if that is long, and the topic.
fn long_help_request<'a>(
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
    // All of a server's flags are under one heading.
    let is_role = command.get_arguments().any(|arg| arg.get_id() == "ps_id");
    command.get_arguments().nth(MOST_SHOWN).filter(|_| !is_role)?;
    let is_help = |word: &&str| matches!(*word, "-h" | "--help") || word.starts_with("--help=");
    let attached =
        if is_help_command { None } else { words.find(is_help)?.strip_prefix("--help=") };
    let next = words.next().filter(|word| word.chars().all(|c| c.is_ascii_alphabetic()));
    Some((command.clone().bin_name(name), attached.or(next)))
}

fn help_on(command: Command, topic: Option<&str>) -> gradhive_core::Result<Command> {
    let is_job = command.get_arguments().any(|arg| arg.get_id() == "grads_to_wait");
    let topic_of = |arg: &Arg| {
        let heading = arg.get_help_heading().or(is_job.then_some("Job"));
        heading.map(|heading| heading.split(' ').next().unwrap_or_default().to_lowercase())
    };
    let topics =
        BTreeSet::from_iter(command.get_arguments().filter_map(topic_of).chain([ALL.into()]));
    let name = command.get_bin_name().unwrap_or_default().to_owned();
    let command = command.disable_help_flag(true).disable_version_flag(true).mut_args(as_switch);
    match topic.map(str::to_lowercase) {
        None => {
            let more = format!(
                "More flags: {name} --help TOPIC, one of {}",
                Vec::from_iter(topics).join(", ")
            );
            let end =
                command.get_after_help().map_or(more.clone(), |end| format!("{end}\n\n{more}"));
            Ok(match is_job {
                true => command
                    .override_usage(format!("{name} [JOB.toml] [OPTIONS]"))
                    .mut_args(as_common),
                false => command
                    .mut_args(|arg| if topic_of(&arg).is_some() { arg.hide(true) } else { arg }),
            }
            .after_help(end))
        }
        Some(topic) if topic == ALL => Ok(command),
        Some(topic) if topics.contains(&topic) => {
            Ok(command.help_template("{all-args}").mut_args(|arg| {
                if topic_of(&arg).as_ref() == Some(&topic) { arg } else { arg.hide(true) }
            }))
        }
        Some(topic) => Err(unknown_name("topic", &topic, topics)),
    }
}

/// Shows that a switch needs no value, which [`normalize_args`] sees to.
fn as_switch(arg: Arg) -> Arg {
    match arg.get_value_names() {
        Some([name]) if name == "BOOL" => arg.num_args(0..=1).hide_possible_values(true),
        _ => arg,
    }
}

fn as_common(arg: Arg) -> Arg {
    match COMMON.iter().enumerate().find(|(_, (id, _))| arg.get_id() == id) {
        Some((place, &(_, words))) => arg
            .help_heading("Common flags")
            .help(words)
            .display_order(place)
            .hide_possible_values(true),
        None => arg.hide(true),
    }
}
