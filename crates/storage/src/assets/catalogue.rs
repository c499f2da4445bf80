//! The items that a model may recommend.

use gradhive_core::Result;
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::values::Columns;
use gradhive_model::{Ids, Schema};

use super::arrays::{self, Array, Arrays};
use super::{Asset, Values};
use crate::store::Location;

/// The items, the most popular first.
#[derive(Clone, Debug, PartialEq)]
pub struct Catalogue {
    /// Their ids and values.
    pub items: Values,
    /// A record for each, with the features of the item's [side](Schema::side).
    pub features: Columns,
    /// Of the training data, which may have other items too.
    pub counts: ItemCounts,
}

impl Catalogue {
    /// Stores it as `file`.
    pub fn write(&self, file: &Location) -> Result<Asset> {
        let (ids, counts) = self.counts.parts();
        let mut all = Vec::from(self.items.arrays("items"));
        all.extend([Array::new("counted.ids", ids), Array::new("counted.counts", counts)]);
        all.push(Array::new("dense", &self.features.dense));
        for (number, (values, ends, weights)) in
            self.features.sparse.iter().map(Ids::parts).enumerate()
        {
            all.push(Array::new(format!("sparse.{number}.ids"), values));
            all.push(Array::new(format!("sparse.{number}.ends"), ends));
            all.push(Array::new(format!("sparse.{number}.weights"), weights));
        }
        arrays::write(file, all)
    }

    /// Reads that of a model with this `schema` into memory.
    pub fn read(asset: &Asset, schema: &Schema) -> Result<Self> {
        let (arrays, side) = (Arrays::open(asset)?, schema.side(true));
        let items = Values::read(&arrays, "items")?;
        let mut features = Columns::missing(&side, items.ids().len());
        let dense = arrays.get("dense")?;
        arrays.require(dense.len() == features.dense.len() && !items.ids().is_empty())?;
        features.dense.copy_from_slice(dense);
        for (number, ids) in features.sparse.iter_mut().enumerate() {
            let name = |part| format!("sparse.{number}.{part}");
            let (values, ends) = (arrays.get(&name("ids"))?, arrays.get(&name("ends"))?);
            let weights = arrays.get(&name("weights"))?;
            *ids = Ids::from_parts(values.to_vec(), ends.to_vec(), weights.to_vec())
                .unwrap_or_default();
            arrays.require(ids.records() == items.ids().len())?;
        }
        Ok(Self { items, features, counts: counts_in(&arrays)? })
    }

    /// Reads only the counts, which is all that training needs.
    pub fn read_counts(asset: &Asset) -> Result<ItemCounts> {
        counts_in(&Arrays::open(asset)?)
    }
}

fn counts_in(arrays: &Arrays) -> Result<ItemCounts> {
    let (ids, counts) = (arrays.get::<u64>("counted.ids")?, arrays.get::<u64>("counted.counts")?);
    Ok(ItemCounts::new(ids.iter().copied().zip(counts.iter().copied())))
}
