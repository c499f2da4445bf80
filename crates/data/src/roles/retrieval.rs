//! Which columns are the user's and the item's, in a retrieval job that trains on its rows as they are.

use gradhive_core::settings::{EventColumns, Settings};
use gradhive_core::{Error, Result, quoted};
use gradhive_model::{Retrieval, Schema};

use super::are_inferred;
use crate::Notes;
use crate::features::Sections;
use crate::format::{DataFile, position_of};

/// A column with such a name says whether its row is a positive.
const CLICK_NAMES: [&str; 4] = ["click", "clicked", "is_click", "is_clicked"];
const USER_WORDS: [&str; 4] = ["user", "customer", "visitor", "uid"];

/// Checks that data with no label can be taken as all positive, and says that it is.
pub(super) fn take_as_positives(
    file: &DataFile,
    settings: &Settings,
    notes: &mut Notes,
) -> Result<()> {
    let is_click = |name: &&String| CLICK_NAMES.contains(&name.to_lowercase().as_str());
    if let Some(name) = file.names().find(is_click).filter(|_| are_inferred(settings)) {
        return Err(Error::input(format!(
            "{} has the column {}, but no label is named; give it as --label, or if every record \
             is a positive, leave it out of --sparse-features",
            file.path.display(),
            quoted(name)
        )));
    }
    notes.add_always("no label is named, so every record counts as a positive".to_owned());
    Ok(())
}

/// A column's name in lower case, less any ending such as `_id`.
fn stem(name: &str) -> String {
    let name = name.to_lowercase();
    let rest = name.strip_suffix("id").filter(|rest| rest.len() > 1).unwrap_or(&name);
    rest.trim_end_matches(['_', '-', ' ']).to_owned()
}

fn names_an_item(name: &&String) -> bool {
    stem(name) == "item"
}

/// The user's column: the one that is named, or else the one that seems to be.
fn user_column(columns: &EventColumns, file: &DataFile, settings: &Settings) -> Option<String> {
    let others = Vec::from_iter(file.names().filter(|name| {
        position_of(columns.item.iter(), name).is_none()
            && !super::names_a_time(name)
            && !super::holds_row_numbers(name)
    }));
    let names_a_user = |name: &&&String| USER_WORDS.contains(&stem(name).as_str());
    let only = others.first().filter(|_| others.len() == 1);
    let guessed = others.iter().find(names_a_user).or(only).map(|name| (*name).clone());
    columns.user.clone().or(guessed).or(settings.group.clone())
}

/// `settings`, in which the user and the item are categories even if they are written as numbers.
pub(super) fn with_ids(
    settings: &Settings,
    columns: &EventColumns,
    file: &DataFile,
) -> Result<Settings> {
    let mut with_ids = settings.clone();
    let item = columns.item.iter().find(names_an_item).or(columns.item.first());
    for name in user_column(columns, file, settings).iter().chain(item) {
        let is_left_open = are_inferred(settings) && Sections::new(settings)?.get(name).is_none();
        if let Some(place) = position_of(file.names(), name).filter(|_| is_left_open) {
            let name = file.names().nth(place).expect("it was found there");
            with_ids.features.entry(name.clone()).or_default().namespace = Some(name.clone());
        }
    }
    Ok(with_ids)
}

/// The roles of the features in `schema`. `None` if the item has no id, and the job needs none.
pub(super) fn roles(
    (schema, has_label): (&Schema, bool),
    (columns, file): (&EventColumns, &DataFile),
    settings: &Settings,
) -> Result<Option<Retrieval>> {
    let names = Vec::from_iter(
        schema.dense.iter().map(|own| own.name.clone()).chain(schema.sparse_names()),
    );
    let spelt = |name: &String| {
        let place = position_of(names.iter(), name);
        place
            .map(|place| names[place].clone())
            .ok_or_else(|| gradhive_core::unknown_name("feature", name, &names))
    };
    let is_id = |name: &String| {
        let feature = schema.sparse_place(name).map(|place| &schema.sparse[place]);
        feature.is_some_and(|own| {
            !own.multi_valued && own.recipe.cross.is_none() && own.recipe.boundaries.is_none()
        })
    };
    let no_id = |key: &str, name: &str| {
        Error::input(format!(
            "`{key}` must name a sparse feature with one id in each record, and {} is none; name it in --sparse-features",
            quoted(name)
        ))
    };
    let item_features = columns
        .item
        .iter()
        .map(spelt)
        .collect::<Result<Vec<_>>>()
        .map_err(|e| e.within("`item`"))?;
    let ranks = columns.is_for_retrieval || !has_label;
    let mut ids = item_features.iter().filter(|name| is_id(name));
    let Some(item) = ids.clone().find(names_an_item).or(ids.next()) else {
        return if ranks { Err(no_id("item", &columns.item[0])) } else { Ok(None) };
    };
    let user = user_column(columns, file, settings).and_then(|name| spelt(&name).ok());
    let user = user.filter(|name| is_id(name) && !item_features.contains(name));
    if let (Some(name), None) = (&columns.user, &user) {
        return Err(no_id("user", name));
    }
    let mut roles = Retrieval::new(user, item, item_features.clone());
    (roles.has_label, roles.ranks, roles.includes_seen) = (has_label, ranks, settings.include_seen);
    Ok(Some(roles))
}
