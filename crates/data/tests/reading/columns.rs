//! Parquet is decoded by columns, and must give the bits that its rows would.

use arrow_array::*;
use gradhive_core::random::{Purpose, Rng};
use gradhive_data::index_held_out;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use super::*;

const FEATURES: &str = "label = 'label'\nminibatch_size = 70\nshuffle = true\nmax_bad_records = 999
    dense_features = 'small,huge,single,double,written'
    sparse_features = 'user,signed,wide,city,truth,single'
    features.pair.cross = ['user', 'city']";

/// The same rows as Parquet and as CSV. A few have no label, and so are bad.
fn files(rng: &mut Rng, rows: usize) -> [Vec<u8>; 2] {
    let mut draws = |most: usize| {
        Vec::from_iter((0..rows).map(|_| (rng.below(20) > 0).then(|| rng.below(most))))
    };
    let mut text = vec![Vec::new(); rows];
    let mut columns: Vec<(&str, ArrayRef)> = Vec::new();
    macro_rules! add {
        ($name:literal, $array:ty, $most:expr, $value:expr) => {
            let values = Vec::from_iter(draws($most).into_iter().map(|draw| draw.map($value)));
            for (cells, value) in text.iter_mut().zip(&values) {
                cells.push(value.as_ref().map(ToString::to_string).unwrap_or_default());
            }
            columns.push(($name, Arc::new(<$array>::from(values))));
        };
    }
    add!("label", Int8Array, 2, |n| n as i8);
    add!("small", Int16Array, 900, |n| n as i16 - 400);
    add!("huge", Int64Array, 900, |n| (n as i64) << 52 | 1);
    add!("single", Float32Array, 40, |n| n as f32 / 4.0);
    add!("double", Float64Array, 9000, |n| n as f64 / 8.0 - 3.0);
    add!("written", StringArray, 900, |n| format!("{n}.5"));
    add!("user", Int32Array, 9, |n| 7i32.pow(n as u32) - 1);
    add!("signed", Int64Array, 30, |n| n as i64 - 2);
    add!("wide", UInt64Array, 9, |n| u64::MAX - n as u64);
    add!("city", StringArray, 5, |n| ["Paris", "036", "1.0", "São Paulo", "null"][n].to_owned());
    add!("truth", BooleanArray, 2, |n| n == 1);
    columns.push((
        "time",
        Arc::new(Int32Array::from_iter_values((0..rows as i32).map(|row| row * 37 % 101))),
    ));
    text.iter_mut().zip(0..).for_each(|(cells, row)| cells.push((row * 37 % 101).to_string()));

    let header = Vec::from_iter(columns.iter().map(|(name, _)| *name)).join(",");
    let csv = text.iter().fold(header, |all, cells| all + "\n" + &cells.join(","));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder()
        .set_max_row_group_row_count(Some(1 + rng.below(400)))
        .set_data_page_row_count_limit(16)
        .set_write_batch_size(8)
        .set_statistics_enabled(parquet::file::properties::EnabledStatistics::Chunk)
        .set_offset_index_disabled(rng.below(2) == 0);
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    [writer.into_inner().unwrap(), csv.into()]
}

/// Every minibatch of the training data, and then of any that is held out.
fn batches(data: &Data) -> Vec<Batch> {
    let (settings, bad) = (Settings::default(), &mut BadRecords::new(999));
    let held_out = index_held_out(&data.split.dataset, &data.schema, (&settings, bad)).unwrap();
    let held_out = held_out.map(|dataset| Split::validation(dataset, &settings));
    let read = |split: &Split| {
        let mut reader = split.reader(&data.schema);
        (0..split.plan.epoch_minibatches()).map(move |id| reader.read(MinibatchId(id), 1).unwrap())
    };
    [&data.split].into_iter().chain(&held_out).flat_map(read).collect()
}

#[test]
fn columns_of_any_type_give_the_batches_of_their_csv_whole_streamed_or_split() {
    for seed in 0..36 {
        let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
        let [first, second] = [700, 200].map(|rows| files(&mut rng, rows));
        let streamed = ["", "shuffle_block_records = 9"][seed as usize % 2];
        let split = ["", "validation_split = 0.3", "validation_split = 0.3\nsplit_by = 'time'"]
            [seed as usize % 3];
        let job = format!("{streamed}\n{split}\n{FEATURES}");
        let read =
            |files: [&[u8]; 2]| batches(&open(&[("a", files[0]), ("b", files[1])], &job).unwrap());
        let expected = read([&first[1], &second[1]]);
        assert!(read([&first[0], &second[0]]) == expected, "seed {seed}");
        assert!(read([&first[0], &second[1]]) == expected, "seed {seed}, in two formats");
    }
}
