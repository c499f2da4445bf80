//! One NumPy array, alone or in an archive.

use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use chrono::{DateTime, Months, TimeDelta};
use gradhive_storage::store::Reader;
use npyz::{Endianness, NpyHeader, Order, TimeUnits, TypeChar, TypeStr};

use crate::format::row::MAX_RECORD_BYTES;
use crate::source::{self, damage};
use crate::value::{self, Value};

const MAX_HEADER_BYTES: u32 = 1 << 20;
/// An array in Fortran's order has to be held whole.
const MAX_FORTRAN_BYTES: u64 = 2 << 30;

pub(super) fn refusal(why: String) -> io::Error {
    io::Error::other(why)
}

/// An array that is read a record at a time.
pub(super) struct Array {
    pub header: NpyHeader,
    data: Box<dyn Read + Send>,
    /// The CRC-32 that an archive gives.
    checksum: Option<(u32, crc32fast::Hasher)>,
    pub record_bytes: usize,
}

impl Array {
    pub(super) fn open(path: &Path, member: Option<&str>) -> io::Result<Self> {
        let (mut data, mut checksum): (Box<dyn Read + Send>, _) = match member {
            None => (source::stream(path)?, None),
            Some(name) => {
                let file = Reader::open(path)?;
                let mut archive = zip::ZipArchive::new(file.stream()).map_err(damage)?;
                let index =
                    archive.index_for_name(name).ok_or_else(|| damage("an array is gone"))?;
                let (entry, mut stored) =
                    (archive.by_index_raw(index).map_err(damage)?, file.stream());
                stored.seek(SeekFrom::Start(entry.data_start()))?;
                let stored = BufReader::new(stored.take(entry.compressed_size()));
                let data: Box<dyn Read + Send> = match entry.compression() {
                    zip::CompressionMethod::Stored => Box::new(stored),
                    _ => Box::new(BufReader::new(flate2::bufread::DeflateDecoder::new(stored))),
                };
                (data, Some((entry.crc32(), crc32fast::Hasher::new())))
            }
        };
        let mut head = vec![0; 12];
        data.read_exact(&mut head)?;
        let len = match head[6..] {
            [1, _, a, b, ..] => u32::from_le_bytes([a, b, 0, 0]).saturating_sub(2),
            [_, _, a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
            _ => 0,
        };
        data.by_ref().take(len.min(MAX_HEADER_BYTES).into()).read_to_end(&mut head)?;
        // The library would allocate for any length, and its parser is slow on deep brackets.
        let depths = head[10..].iter().scan(0, |depth, byte| {
            *depth +=
                i32::from(b"([{".contains(byte)) - i32::from(b")]}".contains(byte)).min(*depth);
            Some(*depth)
        });
        if len > MAX_HEADER_BYTES || depths.max() > Some(6) {
            return Err(damage("its header is too long or too deep"));
        }
        checksum.iter_mut().for_each(|(_, hasher)| hasher.update(&head));
        let header = source::guarded(|| {
            NpyHeader::from_reader(&head[..]).map_err(|_| damage("its header can't be parsed"))
        })?;
        let item_bytes = header.dtype().num_bytes().filter(|_| !header.uses_pickled_array());
        let item_bytes = item_bytes
            .ok_or_else(|| refusal("it holds Python objects; save numbers or strings".into()))?;
        let record_bytes = header
            .shape()
            .iter()
            .skip(1)
            .fold(item_bytes, |bytes, &size| bytes.saturating_mul(size as usize));
        if !(1..=MAX_RECORD_BYTES).contains(&record_bytes) {
            return Err(refusal(format!(
                "it declares the shape {:?}, whose records are empty or over 16 MiB",
                header.shape()
            )));
        }
        Ok(Self { header, data, checksum, record_bytes })
    }

    pub(super) fn records(&self) -> u64 {
        self.header.shape().first().copied().unwrap_or(1)
    }

    pub(super) fn put_in_c_order(&mut self) -> io::Result<()> {
        let (shape, total) =
            (self.header.shape().to_vec(), self.records().saturating_mul(self.record_bytes as u64));
        if self.header.order() == Order::C || shape.len() < 2 || total == 0 {
            return Ok(());
        }
        if total > MAX_FORTRAN_BYTES {
            return Err(refusal(
                "it is over 2 GiB in Fortran's order; save numpy.ascontiguousarray of it".into(),
            ));
        }
        let mut stored = Vec::new();
        self.read(total, &mut stored)?;
        self.finish()?;
        let item = (total / shape.iter().product::<u64>()) as usize;
        let mut ordered = Vec::with_capacity(stored.len());
        for mut index in 0..total / item as u64 {
            let axes = shape.iter().rev().map(|&size| (size, index % size, index /= size));
            let place = axes.fold(0, |place, (size, at, ())| place * size + at);
            ordered.extend_from_slice(&stored[place as usize * item..][..item]);
        }
        self.data = Box::new(Cursor::new(ordered));
        Ok(())
    }

    pub(super) fn read(&mut self, len: u64, out: &mut Vec<u8>) -> io::Result<()> {
        out.clear();
        if (self.data.by_ref().take(len).read_to_end(out)? as u64) < len {
            return Err(damage("an array is shorter than its shape"));
        }
        self.checksum.iter_mut().for_each(|(_, hasher)| hasher.update(out));
        Ok(())
    }

    pub(super) fn finish(&mut self) -> io::Result<()> {
        let is_sound =
            self.checksum.take().is_none_or(|(expected, hasher)| hasher.finalize() == expected);
        if !is_sound || self.data.read(&mut [0])? > 0 {
            return Err(damage("an array is longer than its shape, or doesn't match its checksum"));
        }
        Ok(())
    }
}

fn word(kind: &TypeStr, bytes: &[u8]) -> u64 {
    match kind.endianness() {
        Endianness::Big => bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        _ => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Packs a `datetime64` as a CSV file would have it, and a `timedelta64` as milliseconds.
/// One beyond the calendar keeps its number.
pub(super) fn pack_time(kind: &TypeStr, bytes: &[u8], out: &mut Vec<u8>) {
    const NOT_A_TIME: i64 = i64::MIN;
    let (ticks, start) = (word(kind, bytes).cast_signed(), DateTime::UNIX_EPOCH.naive_utc());
    let after_months = |months: i64| {
        let count = Months::new(months.unsigned_abs().try_into().ok()?);
        if months < 0 { start.checked_sub_months(count) } else { start.checked_add_months(count) }
    };
    let after = |time: Option<TimeDelta>| start.checked_add_signed(time?);
    let moment = match kind.time_units() {
        _ if ticks == NOT_A_TIME => return,
        Some(TimeUnits::Year) => after_months(ticks.saturating_mul(12)),
        Some(TimeUnits::Month) => after_months(ticks),
        Some(TimeUnits::Week) => after(TimeDelta::try_weeks(ticks)),
        Some(TimeUnits::Day) => after(TimeDelta::try_days(ticks)),
        Some(TimeUnits::Hour) => after(TimeDelta::try_hours(ticks)),
        Some(TimeUnits::Minute) => after(TimeDelta::try_minutes(ticks)),
        Some(TimeUnits::Second) => after(TimeDelta::try_seconds(ticks)),
        Some(TimeUnits::Millisecond) => after(TimeDelta::try_milliseconds(ticks)),
        Some(TimeUnits::Microsecond) => after(Some(TimeDelta::microseconds(ticks))),
        Some(TimeUnits::Nanosecond) => after(Some(TimeDelta::nanoseconds(ticks))),
        _ => None,
    };
    match moment {
        Some(moment) if kind.type_char() == TypeChar::TimeDelta => {
            Value::Double((moment - start).as_seconds_f64() * 1e3).pack(out)
        }
        Some(moment) => Value::Text(moment.to_string().as_bytes()).pack(out),
        None => value::pack_integer(ticks, out),
    }
}

pub(super) fn pack(kind: &TypeStr, bytes: &[u8], out: &mut Vec<u8>) {
    let word = |bytes: &[u8]| word(kind, bytes);
    match (kind.type_char(), bytes.len()) {
        (TypeChar::Bool, 1) => value::pack_truth(bytes[0] != 0, out),
        (TypeChar::Uint, 1..=8) => value::pack_integer(word(bytes), out),
        (TypeChar::Int | TypeChar::DateTime | TypeChar::TimeDelta, len @ 1..=8) => {
            let spare = 64 - 8 * len;
            value::pack_integer((word(bytes) << spare).cast_signed() >> spare, out);
        }
        (TypeChar::Float, 2) => {
            Value::Single(half::f16::from_bits(word(bytes) as u16).into()).pack(out)
        }
        (TypeChar::Float, 4) => Value::Single(f32::from_bits(word(bytes) as u32)).pack(out),
        (TypeChar::Float, 8) => Value::Double(f64::from_bits(word(bytes))).pack(out),
        (TypeChar::ByteStr, _) => Value::Text(
            &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)],
        )
        .pack(out),
        (TypeChar::UnicodeStr, _) => {
            let text: String = bytes
                .chunks(4)
                .map(|unit| char::from_u32(word(unit) as u32).unwrap_or('\u{fffd}'))
                .collect();
            Value::Text(text.trim_end_matches('\0').as_bytes()).pack(out);
        }
        _ => Value::Unusable(kind.to_string().as_bytes()).pack(out),
    }
}
