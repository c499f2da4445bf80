use clap::Parser;

use std::path::PathBuf;

use super::*;

#[derive(Parser)]
struct Command {
    file: Option<PathBuf>,
    #[command(flatten)]
    flags: JobFlags,
}

fn resolve(text: &str, args: &str) -> Result<Settings> {
    let args = normalize_args(["train"].into_iter().chain(args.split_whitespace()).map(Into::into));
    let file = JobFile { path: Path::new("jobs/daily.toml"), text };
    Settings::resolve(Some(file), Command::parse_from(args).flags, Path::new("/home"))
}

#[test]
fn a_flag_beats_the_file_in_either_spelling() {
    let file = "minibatch-size = 8\nnum_epochs = 3\n[model_params]\ndim = 4\nhidden = [2]";
    let mut settings = resolve(file, "--minibatch_size 16 --model-params dim=5").unwrap();
    assert_eq!((settings.minibatch_size(), settings.num_epochs), (16, Some(3)));
    assert_eq!(settings.model_params.get("dim", 0), Ok(5));
    assert_eq!(settings.model_params.get("hidden", vec![0]), Ok(vec![2]));
    assert_eq!(settings.job_name, "daily");
}

#[test]
fn a_switch_takes_a_value_only_if_it_is_true_or_false() {
    let settings = resolve("", "--use_async job.toml --shuffle False").unwrap();
    assert!(settings.use_async && !settings.shuffle);
    assert!(!resolve("use_async = true", "--use-async=false").unwrap().use_async);
}

#[test]
fn a_path_is_relative_to_where_it_was_written() {
    let settings = resolve("training_data = 'a.csv'", "--validation-data b.csv,/c.csv").unwrap();
    assert_eq!(settings.training_data.0, [Path::new("/home/jobs/a.csv")]);
    assert_eq!(settings.validation_data.0, [Path::new("/home/b.csv"), Path::new("/c.csv")]);
}

#[test]
fn ranges_expand_and_keep_their_padding() {
    let names = |text: &str| text.parse::<NameList>().map(|list| list.0.join(" "));
    assert_eq!(names("y, C9..C11,x08..x10,a..b").unwrap(), "y C9 C10 C11 x08 x09 x10 a..b");
    assert!(names("C3..C1").is_err() && names("A1..B2").is_err());
}

#[test]
fn a_mistake_in_the_file_is_given_its_line() {
    let message = |text| resolve(text, "").unwrap_err().message;
    assert_eq!(
        message("seed = 1\nnum_epoch = 2"),
        "jobs/daily.toml:2: unknown key `num_epoch`; did you mean `num_epochs`?"
    );
    assert!(message("\n\nseed = 'x'").starts_with("jobs/daily.toml:3: bad value for `seed`"));
    assert!(message("seed = 1\nlabel = ").starts_with("jobs/daily.toml:2: "));
    assert!(message("[tables.t]\nrate = 1").contains("unknown field `rate`"));
    assert!(message("num_epochs = 1\nnum-epochs = 2").contains("given twice"));
}

#[test]
fn the_resolved_file_reads_back_the_same() {
    let file =
        "timeout = 90\n[tables.t]\ninitializer = 'normal(std=1)'\n[features.a]\nnamespace='b'";
    let args = "--optimizer adamw --learning-rate-scheduler cosine --device cuda:1 --label y";
    let written = resolve(file, args).unwrap().to_toml().unwrap();
    assert_eq!(resolve(&written, "").unwrap().to_toml().unwrap(), written);
}

#[test]
fn contradictions_name_the_flag() {
    for (args, flag) in [
        ("--use-async --grads-to-wait 2", "--grads-to-wait"),
        ("--use-async --sync-version-tolerance 1", "--sync-version-tolerance"),
        ("--get-model-steps 2", "--get-model-steps"),
        ("--lr-staleness-modulation", "--lr-staleness-modulation"),
        ("--early-stop-patience 2", "--early-stop-patience"),
        ("--num-workers 0", "--num-workers"),
        ("--learning-rate -1", "--learning-rate"),
    ] {
        let settings = resolve("model_def = 'lr'\ntraining_data = 'a'", args).unwrap();
        assert!(settings.check().unwrap_err().message.starts_with(flag), "{args}");
    }
}
