//! Files to shuffled minibatches, and a minibatch to its distinct ids.

use std::sync::Arc;

use criterion::{Criterion, Throughput};
use gradhive_core::MinibatchId;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::{JobFile, Settings};
use gradhive_data::{BadRecords, Notes, Split, fit};
use gradhive_model::Table;
use gradhive_model::lookup::Deduplicator;

const RECORDS: u64 = 1 << 15;
const MINIBATCH: u64 = 512;

/// Each format's file name, contents and keys of the job file.
fn files() -> [(&'static str, Vec<u8>, &'static str); 3] {
    let mut rng = Rng::new(0, Purpose::Minibatch, &[]);
    let (mut csv, mut libsvm) = (String::new(), String::new());
    for record in 0..RECORDS {
        let ids: Vec<usize> = (0..26).map(|_| 100_000f32.powf(rng.unit()) as usize).collect();
        let numbers = (0..13).map(|_| format!(",{:.4}", rng.unit()));
        let cells: String = numbers.chain(ids.iter().map(|id| format!(",{id}"))).collect();
        let pairs: String =
            (0..).zip(&ids).map(|(field, id)| format!(" {}:1", 100_000 * field + id)).collect();
        csv += &format!("{}{cells}\n", record % 2);
        libsvm += &format!("{}{pairs}\n", record % 2);
    }
    let columns = "column_names = 'label,I1..I13,C1..C26'\ndense_features = 'I1..I13'\nsparse_features = 'C1..C26'";
    [("a.csv", csv.into(), columns), ("a.libsvm", libsvm.into(), ""), (IMAGES, idx(&[28, 28]), "")]
}

const IMAGES: &str = "a-images-idx3-ubyte";
const LABELS: &str = "a-labels-idx1-ubyte";

fn idx(shape: &[u32]) -> Vec<u8> {
    let sizes = [&[RECORDS as u32], shape].concat();
    let header = [0, 0, 8, sizes.len() as u8]
        .into_iter()
        .chain(sizes.iter().flat_map(|size| size.to_be_bytes()));
    header.chain((0..sizes.iter().product()).map(|at: u32| (at % 10) as u8)).collect()
}

pub fn readers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reader");
    group.throughput(Throughput::Elements(MINIBATCH));
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join(LABELS), idx(&[])).unwrap();
    for (name, bytes, keys) in files() {
        std::fs::write(scratch.path().join(name), bytes).unwrap();
        let text = format!("training_data = '{name}'\nminibatch_size = {MINIBATCH}\n{keys}");
        let job = JobFile { path: "job.toml".as_ref(), text: &text };
        let settings = Settings::resolve(Some(job), Default::default(), scratch.path()).unwrap();
        let (schema, dataset) =
            fit(&settings, &mut BadRecords::new(0), &mut Notes::default()).unwrap();
        let schema = Arc::new(schema);
        // On through the epochs, so that no window is read twice.
        let (mut reader, mut ids) = (Split::training(dataset, &settings).reader(&schema), 0..);
        let mut read = || reader.read(MinibatchId(ids.next().unwrap()), 1).unwrap();
        group.bench_function(name, |bencher| bencher.iter(&mut read));
        if !schema.sparse.is_empty() {
            let (batch, table, mut deduplicator) =
                (read(), Table::new("rows", 16, schema.sparse_names()), Deduplicator::default());
            group.bench_function(format!("{name}, distinct ids"), |bencher| {
                bencher.iter(|| deduplicator.lookup(&batch, &table).unwrap());
            });
        }
    }
}
