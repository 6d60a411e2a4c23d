//! The names of Redis keys, and their cluster slots.

use std::sync::{Arc, LazyLock};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;

/// Colons would blur name and key, and braces would choose a cluster slot.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/').remove(b'@');

/// Longer text is stored as a digest.
const MAX_TEXT_BYTES: usize = 128;

pub const SLOT_COUNT: usize = 16_384;

pub type KeyBytes = SmallVec<[u8; 96]>;

/// What a limit's keys are called.
#[derive(Clone)]
pub struct KeyNaming {
    pub name: String,
    /// Separates limits that have one name. Their keys still share a slot.
    pub suffix: String,
    /// The name under which format 1 kept the state, if it had no suffix.
    pub legacy_name: Option<String>,
}

/// What follows a limit's suffix in the keys of one rate of an HTTP rule. The fields are as in [`OtherKeys`].
#[derive(Default)]
pub struct RateKeys {
    pub own: String,
    pub preferred: Option<String>,
    pub sources: [Option<String>; 2],
    pub skips_legacy_key: bool,
}

/// Where else a member's state may be.
#[derive(Clone, Default)]
pub struct OtherKeys {
    /// Read if it holds format 1, and the member's own key is missing.
    pub legacy: Option<Arc<[u8]>>,
    /// Used in place of the member's own key while it exists.
    pub preferred: Option<Arc<[u8]>>,
    /// The first that holds a state of the member's period is copied, if its own key is missing.
    pub sources: [Option<Arc<[u8]>>; 2],
    /// It exists if this report has been applied.
    pub report_marker: Option<Arc<[u8]>>,
}

impl OtherKeys {
    pub fn list_keys(&self) -> [Option<&[u8]>; 5] {
        [&self.legacy, &self.preferred, &self.sources[0], &self.sources[1], &self.report_marker]
            .map(Option::as_deref)
    }
}

/// `PREFIX:atomic-limiter:NAME:KIND:`.
pub fn create_key_prefix(service_prefix: &str, name: &str, policy: &AnyPolicy) -> KeyBytes {
    let mut prefix = KeyBytes::new();
    if !service_prefix.is_empty() {
        append_text(&mut prefix, service_prefix.as_bytes());
        prefix.push(b':');
    }
    prefix.extend_from_slice(b"atomic-limiter:");
    append_text(&mut prefix, name.as_bytes());
    prefix.extend([b':', get_kind_letter(policy), b':']);
    prefix
}

/// Each kind of state has keys of its own, with one of these letters.
pub const KIND_LETTERS: [u8; 3] = *b"bwf";

pub fn get_kind_index(policy: &AnyPolicy) -> usize {
    match policy.0 {
        AnyAlgorithm::Gcra(_) | AnyAlgorithm::WarmUp(_) => 0,
        AnyAlgorithm::SlidingLog(_) => 1,
        AnyAlgorithm::FixedWindow(_) => 2,
    }
}

fn get_kind_letter(policy: &AnyPolicy) -> u8 {
    KIND_LETTERS[get_kind_index(policy)]
}

#[inline]
pub fn append_text(key: &mut KeyBytes, text: &[u8]) {
    if text.len() > MAX_TEXT_BYTES {
        key.extend(format!("#{}", compute_digest(text)).bytes());
    } else {
        percent_encode(text, ESCAPED).for_each(|piece| key.extend_from_slice(piece.as_bytes()));
    }
}

/// The key of a policy's member. The hash tag keeps it in the slot of `base`.
pub fn create_member_key(
    base: &Arc<[u8]>,
    suffixes: [&str; 2],
    index: usize,
    policy: &AnyPolicy,
) -> Arc<[u8]> {
    if (suffixes, index) == (["", ""], 0) {
        return Arc::clone(base);
    }
    let position = [b'0' + index as u8, get_kind_letter(policy)];
    let [first, second] = suffixes.map(str::as_bytes);
    [&b"{"[..], base, b"}:", first, second, if index > 0 { &position[..] } else { &[] }]
        .concat()
        .into()
}

pub fn compute_digest(text: &[u8]) -> String {
    format!("{:x}", Sha256::digest(text))
}

/// Users' text is escaped, so only a key's own hash tag has braces.
pub fn compute_slot(key: &[u8]) -> u16 {
    let tag = key.split(|byte| matches!(byte, b'{' | b'}')).nth(1);
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOT_COUNT as u16
}

/// A key that belongs to no limit, in `slot` if there is one.
pub fn create_own_key(service_prefix: &str, slot: Option<u16>, name: &str) -> Vec<u8> {
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let (mut tags, mut missing_count) = (vec![0; SLOT_COUNT], SLOT_COUNT);
        for number in 1u32.. {
            let tag = &mut tags[usize::from(compute_slot(number.to_string().as_bytes()))];
            (*tag, missing_count) =
                if *tag == 0 { (number, missing_count - 1) } else { (*tag, missing_count) };
            if missing_count == 0 {
                break;
            }
        }
        tags
    });
    let mut key = KeyBytes::new();
    if !service_prefix.is_empty() {
        append_text(&mut key, service_prefix.as_bytes());
        key.push(b':');
    }
    let tag = slot.map(|slot| format!("{{{}}}", TAGS[usize::from(slot)])).unwrap_or_default();
    [&key[..], format!("atomic-limiter:#:{tag}{name}").as_bytes()].concat()
}
