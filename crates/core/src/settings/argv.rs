//! The spellings of a command line that clap doesn't take by itself.

use std::ffi::OsString;

use super::keys::SWITCHES;

/// Turns `--minibatch_size` into `--minibatch-size`, and gives a bare switch its `true`, so that
/// `--use-async job.toml` and `--shuffle false` both mean what they seem to.
pub fn normalize_args(args: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let as_bool = |text: &str| text.to_lowercase().parse::<bool>().ok();
    let mut args = args.into_iter().peekable();
    let mut out = Vec::new();
    while let Some(arg) = args.next() {
        let Some(flag) = arg.to_str().filter(|text| text.starts_with("--")) else {
            out.push(arg);
            continue;
        };
        if flag == "--" {
            out.push(arg);
            out.extend(args);
            break;
        }
        let (name, value) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v)));
        let name = name.replace('_', "-");
        let value = match value {
            _ if !SWITCHES.contains(&name.as_str()) => value.map(str::to_owned),
            Some(value) => Some(value.to_lowercase()),
            None => {
                let given = args.peek().and_then(|next| as_bool(next.to_str()?));
                args.next_if(|_| given.is_some());
                Some(given.unwrap_or(true).to_string())
            }
        };
        out.push(value.map_or(name.clone(), |value| format!("{name}={value}")).into());
    }
    out
}
