//! One value of the configuration file.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use crate::rate::text::get_excerpt;

pub const NUMBER: &str = "a whole number";

pub type RuleError = Box<dyn std::error::Error>;

/// Any value. Its type is checked later, so that the error can name the rule and the field.
#[derive(Clone, Default, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    #[default]
    Missing,
    Flag(bool),
    Number(u64),
    Text(String),
    List(Vec<Setting>),
    Table(#[serde(deserialize_with = "deserialize_table")] BTreeMap<String, Setting>),
    Other(IgnoredAny),
}

/// In YAML a key such as `12345` is a number.
fn deserialize_table<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Setting>, D::Error> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    #[serde(untagged)]
    enum TableKey {
        Text(String),
        Number(u64),
        Flag(bool),
    }
    let convert_key = |key| match key {
        TableKey::Text(text) => text,
        TableKey::Number(number) => number.to_string(),
        TableKey::Flag(flag) => flag.to_string(),
    };
    let entries = BTreeMap::<TableKey, Setting>::deserialize(deserializer)?;
    Ok(entries.into_iter().map(|(key, value)| (convert_key(key), value)).collect())
}

impl Setting {
    /// A single value counts as a list of one.
    pub fn as_list(&self) -> &[Self] {
        match self {
            Self::Missing => &[],
            Self::List(items) => items,
            item => std::slice::from_ref(item),
        }
    }

    pub fn to_texts(&self, field: &str) -> Result<Option<Vec<String>>, String> {
        match self {
            // A null item is a line that YAML has left empty.
            Self::List(items) => {
                let texts = items.iter().filter_map(|item| item.to_text(field).transpose());
                texts.collect::<Result<_, _>>().map(Some)
            }
            item => Ok(item.to_text(field)?.map(|text| vec![text])),
        }
    }

    pub fn to_text(&self, field: &str) -> Result<Option<String>, String> {
        match self {
            Self::Missing => Ok(None),
            Self::Text(text) => Ok(Some(text.clone())),
            Self::Number(number) => Ok(Some(number.to_string())),
            Self::Flag(flag) => Ok(Some(flag.to_string())),
            Self::Table(_) => Err(format!(
                "{field} must be text, not a table; a key with dots in it needs quotes"
            )),
            Self::List(_) => Err(format!("{field} must be one value, not a list")),
            Self::Other(_) => {
                Err(format!("{field} must be text, or a whole number that is not negative"))
            }
        }
    }

    pub fn parse_value<T: std::str::FromStr>(
        &self,
        field: &str,
        expected: &str,
    ) -> Result<Option<T>, String> {
        let parse = |text: String| {
            text.trim()
                .to_lowercase()
                .parse()
                .map_err(|_| format!("{field} is {:?}, and must be {expected}", get_excerpt(&text)))
        };
        self.to_text(field)?.map(parse).transpose()
    }

    pub fn iter_entries(
        &self,
        field: &str,
    ) -> Result<impl Iterator<Item = (&String, &Self)>, String> {
        match self {
            Self::Missing => Ok(None.into_iter().flatten()),
            Self::Table(entries) => Ok(Some(entries).into_iter().flatten()),
            _ => Err(format!("{field} must be a table, as in {{ name = \"value\" }}")),
        }
    }
}
