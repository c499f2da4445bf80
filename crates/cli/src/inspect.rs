//! `gradhive inspect`.

use std::path::PathBuf;

use gradhive_core::settings::{
    BadRecordLimit, JobFlags, LabelNames, LabelType, NameList, PathList, Settings,
};
use gradhive_core::{Error, Result};
use gradhive_data::{BadRecords, Inspection, Notes};
use indicatif::HumanCount;

use crate::display::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Files, folders, globs, or s3:// or hdfs:// URLs; or a job file, for its training data and features
    #[arg(value_name = "PATH")]
    path: PathList,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
    /// Also show the first N rows, as they are read
    #[arg(long, value_name = "N", default_value_t = 0)]
    head: usize,
    /// A job file whose settings apply to PATH
    #[arg(long, value_name = "JOB.toml")]
    job_file: Option<PathBuf>,
    /// As for `train`
    #[arg(long, value_name = "NAMES", help_heading = "Columns")]
    column_names: Option<NameList>,
    /// As for `train`
    #[arg(long, value_name = "COLUMNS", help_heading = "Columns")]
    label: Option<LabelNames>,
    /// As for `train`
    #[arg(long, value_name = "TYPE", help_heading = "Columns")]
    label_type: Option<LabelType>,
    /// As for `train`
    #[arg(long, value_name = "COLUMN", help_heading = "Columns")]
    weight: Option<String>,
    /// As for `train`
    #[arg(long, value_name = "COLUMNS", help_heading = "Columns")]
    dense_features: Option<NameList>,
    /// As for `train`
    #[arg(long, value_name = "COLUMNS", help_heading = "Columns")]
    sparse_features: Option<NameList>,
    /// As for `train`
    #[arg(long, value_name = "N", help_heading = "Columns")]
    max_bad_records: Option<u32>,
    /// As for `train`
    #[arg(long, value_name = "VALUE", help_heading = "Columns")]
    positive_label: Option<String>,
    #[command(flatten, next_help_heading = "Columns")]
    spelling: crate::spelling::SpellingArgs,
}

pub fn run(args: Args) -> Result<()> {
    let Args {
        path,
        json,
        head,
        job_file,
        column_names,
        label,
        label_type,
        weight,
        dense_features,
        sparse_features,
        max_bad_records,
        positive_label,
        spelling,
    } = args;
    if path.0.iter().any(|own| gradhive_core::settings::TopicUrl::of(own).is_some()) {
        return Err(Error::input(
            "`inspect` reads files; save some of the topic's records as JSON Lines, and name that",
        ));
    }
    let (job_file, training_data) = match &path.0[..] {
        [only]
            if only.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) =>
        {
            (Some(only.clone()), None)
        }
        _ => (job_file, Some(path)),
    };
    let flags = JobFlags {
        training_data,
        column_names,
        label,
        label_type,
        weight,
        dense_features,
        sparse_features,
        max_bad_records: max_bad_records.map(BadRecordLimit::Count),
        positive_label,
        ..spelling.into_flags()
    };
    let mut settings = gradhive_launch::resolve_settings(job_file.as_deref(), flags)?;
    settings.check_ranges()?;
    settings.validation_data.0.clear();
    if let Some(file) = job_file.filter(|_| settings.data_reader().is_some()) {
        gradhive_launch::check_job_file(&file, &settings, false)?;
    }
    let _converted = crate::plugin::apply_reader(&mut settings, None)?;
    // It describes all the rows, and then tries any split of them.
    let whole = Settings { validation_split: None, ..settings.clone() };
    let mut found = gradhive_data::inspect(&whole, head)?;
    if found.error.is_none() && settings.validation_split.is_some() {
        let bad = &mut BadRecords::new(settings.max_bad_records.count());
        let tried =
            gradhive_data::fit(&settings, bad, &mut Notes::default()).and_then(|(schema, own)| {
                gradhive_data::index_held_out(&own, &schema, (&settings, bad))
            });
        found.error = tried.err().map(|error| error.message);
    }
    print(&if json {
        serde_json::to_string(&found).map_err(Error::failed)? + "\n"
    } else {
        table(&found)
    })?;
    found.error.map_or(Ok(()), |why| Err(Error::input(why)))
}

fn table(Inspection { format, files, rows, columns, head, notes, .. }: &Inspection) -> String {
    let cells =
        columns.iter().map(|column| [&column.name, &column.r#type, column.role, &column.detail]);
    let lines: Vec<[&str; 4]> = [["column", "type", "role", ""]].into_iter().chain(cells).collect();
    let [name, kind, role] = [0, 1, 2]
        .map(|at| lines.iter().map(|line| line[at].chars().count().min(40)).max().unwrap_or(0));
    let mut text = vec![
        format!("format: {format}"),
        format!("files: {files}"),
        format!("rows: {}", HumanCount(*rows)),
        String::new(),
    ];
    text.extend(lines.iter().map(|[a, b, c, d]| format!("{a:name$}  {b:kind$}  {c:role$}  {d}")));
    text.extend((!head.is_empty() || !notes.is_empty()).then(String::new));
    text.extend(head.iter().map(|row| serde_json::Value::from(row.as_slice()).to_string()));
    text.extend(notes.iter().cloned());
    text.iter().map(|line| line.trim_end().replace(char::is_control, " ") + "\n").collect()
}
