//! What `gradhive recommend` writes: each user's items, and the users' and the items' vectors.

use std::path::PathBuf;

use gradhive_core::{Error, Result, quoted};
use gradhive_storage::assets::Values;

use super::arrays::Arrays;
use super::sink::{Kind, Sink};
use super::target::{Target, unwritable};
use crate::value::{self, Value, framed};

/// A column of users or items: its name, and the values that it may hold.
pub type Named<'a> = (&'a str, &'a Values);

/// A file whose rows each begin with some users or items.
pub struct ListFile<'a> {
    path: PathBuf,
    sink: Sink,
    named: Vec<&'a Values>,
}

impl<'a> ListFile<'a> {
    /// Has a row for each recommendation: the user, the item, its `rank` and its `score`.
    pub fn of_recommendations(target: &Target, user: Named<'a>, item: Named<'a>) -> Result<Self> {
        Self::new(target, &[user, item], &[("rank", Kind::Integer), ("score", Kind::Double)])
    }

    /// Has a row for each user or item, with its `vector`.
    pub fn of_vectors(target: &Target, named: Named<'a>) -> Result<Self> {
        Self::new(target, &[named], &[("vector", Kind::Floats)])
    }

    fn new(target: &Target, named: &[Named<'a>], others: &[(&str, Kind)]) -> Result<Self> {
        if let Some((name, _)) =
            named.iter().find(|(name, _)| others.iter().any(|(other, _)| other == name))
        {
            return Err(Error::input(format!(
                "the output would have {} twice; train with another name for that column",
                quoted(name)
            )));
        }
        let kind = |values: &Values| match (0..values.ids().len())
            .all(|place| str::from_utf8(values.text(place)).is_ok())
        {
            _ if values.are_integers() => Kind::Long,
            true => Kind::Text,
            false => Kind::Bytes,
        };
        let columns =
            named.iter().map(|&(name, values)| (name, kind(values))).chain(others.iter().copied());
        let columns = columns.map(|(name, kind)| (name.to_owned(), kind)).collect();
        let sink = Sink::new(target.begin()?, (columns, Arrays::default()), target.is_parquet);
        let (path, named) =
            (target.path.clone(), named.iter().map(|&(_, values)| values).collect());
        Ok(Self { sink: sink.map_err(|error| unwritable(&path, error))?, path, named })
    }

    /// Adds the `items` of a `user`, the best first. Each is given by its place among its values.
    pub fn add_recommendations(&mut self, user: usize, items: &[(usize, f32)]) -> Result<()> {
        for (rank, &(item, score)) in (1u64..).zip(items) {
            let mut digits = itoa::Buffer::new();
            self.add(
                &[user, item],
                &[Value::Numeral(digits.format(rank).as_bytes()), Value::Single(score)],
            )?;
        }
        Ok(())
    }

    /// Adds the `vector` of the user or item at `place`.
    pub fn add_vector(&mut self, place: usize, vector: impl Iterator<Item = f32>) -> Result<()> {
        let mut list = Vec::new();
        value::begin_list(&mut list);
        vector.for_each(|number| framed(&mut list, |out| Value::Single(number).pack(out)));
        self.add(&[place], &[Value::unpack(&list)])
    }

    fn add(&mut self, places: &[usize], others: &[Value]) -> Result<()> {
        let named =
            self.named.iter().zip(places).map(|(values, &place)| Value::Text(values.text(place)));
        let row = Vec::from_iter(named.chain(others.iter().copied()));
        self.sink.add(&row).map_err(|error| unwritable(&self.path, error))
    }

    /// Puts it in place.
    pub fn finish(self) -> Result<()> {
        self.sink.finish().map_err(|error| unwritable(&self.path, error))
    }
}
