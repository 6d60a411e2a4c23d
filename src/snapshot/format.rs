//! What every kind of snapshot has around its limits: its format, its version and a checksum.
//!
//! The fields' names sort in this order too, so that any parser meets the version before the limits.

use core::marker::PhantomData;

use serde::de::Error;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::rate::text::get_excerpt;

const VERSION: u32 = 1;

/// The limits of one kind of snapshot.
pub trait Limits {
    const FORMAT: &str;

    /// The wrapping sum of the numbers in its times, pauses and states, and of 1 for each limit.
    fn sum_values(&self) -> u64;

    /// Whether every state suits its policy.
    fn is_valid(&self) -> bool;
}

/// Limits that have been checked.
#[derive(Clone)]
pub struct Envelope<L>(pub L);

#[derive(Deserialize)]
#[serde(expecting = "a snapshot of atomic-limiter", bound = "L: Limits + Deserialize<'de>")]
struct Fields<L> {
    #[serde(rename = "format", deserialize_with = "check_format")]
    _format: PhantomData<L>,
    #[serde(rename = "format_version", deserialize_with = "check_version")]
    _version: (),
    limits: L,
    checksum: u32,
}

fn check_format<'de, D: Deserializer<'de>, L: Limits>(
    deserializer: D,
) -> Result<PhantomData<L>, D::Error> {
    let format = String::deserialize(deserializer)?;
    (format == L::FORMAT).then_some(PhantomData).ok_or_else(|| {
        D::Error::custom(format_args!(
            "the snapshot's format is {:?}, and must be {:?}",
            get_excerpt(&format),
            L::FORMAT
        ))
    })
}

fn check_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(()),
        version => Err(D::Error::custom(format_args!(
            "the snapshot's format_version is {version}, and this release of atomic-limiter reads version {VERSION}"
        ))),
    }
}

impl<L: Limits + Serialize> Serialize for Envelope<L> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Fields", 4)?;
        fields.serialize_field("format", L::FORMAT)?;
        fields.serialize_field("format_version", &VERSION)?;
        fields.serialize_field("limits", &self.0)?;
        fields.serialize_field("checksum", &(self.0.sum_values() as u32))?;
        fields.end()
    }
}

impl<'de, L: Limits + Deserialize<'de>> Deserialize<'de> for Envelope<L> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Fields::<L> { limits, checksum, .. } = Fields::deserialize(deserializer)?;
        if limits.sum_values() as u32 != checksum {
            Err(D::Error::custom(
                "the snapshot is truncated or damaged: its checksum does not match",
            ))
        } else if !limits.is_valid() {
            Err(D::Error::custom("the snapshot is damaged: a state does not suit its policy"))
        } else {
            Ok(Self(limits))
        }
    }
}
