//! One value of the configuration file.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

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
    Table(BTreeMap<String, Setting>),
    Other(IgnoredAny),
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
            Self::List(items) => items.iter().map(|item| item.to_text(field)).collect(),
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
