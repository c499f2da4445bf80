//! Writes the same rows in each format.

use std::sync::Arc;

use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Float64Array, Int32Array, ListArray, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use prost::encoding::{bytes, float, int64};

use super::*;

#[derive(Clone, Debug)]
pub struct Click {
    pub price: Option<f32>,
    pub city: Option<String>,
    pub history: Vec<i64>,
    pub label: i32,
}

pub const CLICKS: &str =
    "dense_features = 'price'\nsparse_features = 'city,history'\nfeatures.history.pooling = 'mean'";

pub fn csv(rows: &[Click]) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(b"price,city,history,label\n".to_vec());
    for row in rows {
        let history = Vec::from_iter(row.history.iter().map(i64::to_string)).join("|");
        writer.serialize((row.price, &row.city, history, row.label)).unwrap();
    }
    writer.into_inner().unwrap()
}

pub fn jsonl(rows: &[Click]) -> Vec<u8> {
    let line = |Click { price, city, history, label }: &Click| {
        serde_json::json!({"price": price, "city": city, "history": history, "label": label})
            .to_string()
            + "\n"
    };
    rows.iter().map(line).collect::<String>().into()
}

pub fn parquet(rows: &[Click]) -> Vec<u8> {
    let lists = rows.iter().map(|row| Some(row.history.iter().copied().map(Some)));
    let columns: [(_, ArrayRef); 4] = [
        ("label", Arc::new(Int32Array::from_iter_values(rows.iter().map(|row| row.label)))),
        ("history", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))),
        ("city", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.city.clone())))),
        (
            "price",
            Arc::new(Float64Array::from_iter(rows.iter().map(|row| row.price.map(f64::from)))),
        ),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder()
        .set_max_row_group_row_count(Some(70))
        .set_data_page_row_count_limit(16)
        .set_write_batch_size(8);
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn message(fill: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    fill(&mut out);
    out
}

fn field(tag: u32, contents: Vec<u8>) -> Vec<u8> {
    message(|out| bytes::encode(tag, &contents, out))
}

fn example(row: &Click) -> Vec<u8> {
    let features = [
        ("price", field(2, message(|out| float::encode_packed(1, row.price.as_slice(), out)))),
        (
            "city",
            field(1, row.city.iter().flat_map(|city| field(1, city.clone().into())).collect()),
        ),
        ("history", field(3, message(|out| int64::encode_packed(1, &row.history, out)))),
        ("label", field(3, message(|out| int64::encode(1, &row.label.into(), out)))),
    ];
    field(
        1,
        features
            .map(|(name, feature)| field(1, [field(1, name.into()), field(2, feature)].concat()))
            .concat(),
    )
}

pub fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()]
        .concat()
}

pub fn tfrecord(rows: &[Click]) -> Vec<u8> {
    rows.iter()
        .map(example)
        .flat_map(|record| {
            [with_checksum(&record.len().to_le_bytes()), with_checksum(&record)].concat()
        })
        .collect()
}

/// In chunks of 50, which take the three compressors in turn.
pub fn recordio(rows: &[Click]) -> Vec<u8> {
    let chunk = |(rows, compressor): (&[Click], u32)| {
        let plain: Vec<u8> = rows
            .iter()
            .map(example)
            .flat_map(|record| [(record.len() as u32).to_le_bytes().to_vec(), record].concat())
            .collect();
        let stored = match compressor {
            0 => plain,
            1 => message(|out| snap::write::FrameEncoder::new(out).write_all(&plain).unwrap()),
            _ => gzip(&plain),
        };
        let header = [
            0x0102_0304,
            crc32fast::hash(&stored),
            compressor,
            stored.len() as u32,
            rows.len() as u32,
        ];
        [header.map(u32::to_le_bytes).concat(), stored].concat()
    };
    rows.chunks(50).zip([1, 2, 0].into_iter().cycle()).flat_map(chunk).collect()
}

pub fn npy(descr: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

pub fn png(width: u32, colour: [u8; 3]) -> Vec<u8> {
    let mut out = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_pixel(width, 1, image::Rgb(colour))
        .write_to(&mut out, image::ImageFormat::Png)
        .unwrap();
    out.into_inner()
}
