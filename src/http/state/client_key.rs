//! A key as the stores have it. Text may be a secret, and of any length, so they have only its digest.

use crate::http::request::key::KeyValue;

/// The first byte of a digest is that of a multicast address, so it is no client's address.
const DIGEST_TAG: u128 = 0xFF << 120;

#[derive(Clone)]
pub struct ClientKey {
    /// 0 for everybody, an address, or a digest.
    pub local: u128,
    /// Its name in Redis, if the rule is shared.
    #[cfg(feature = "redis")]
    pub remote: Option<Box<str>>,
}

/// It is the same in every process, and so is part of a snapshot's format.
#[inline]
pub fn compute_text_key(text: &[u8]) -> u128 {
    siphasher::sip128::SipHasher13::new().hash(text).as_u128() | DIGEST_TAG
}

#[cfg(feature = "redis")]
#[inline(never)]
fn format_remote_name(value: KeyValue<'_>) -> Box<str> {
    match value {
        KeyValue::Everybody => "all".into(),
        KeyValue::Address(_) => format!("ip-{}", value.to_text()).into(),
        KeyValue::Text(text) => format!("key-{}", crate::redis::keys::compute_digest(text)).into(),
    }
}

impl ClientKey {
    #[inline(always)]
    pub fn new(value: KeyValue<'_>, _is_remote: bool) -> Self {
        Self {
            local: match value {
                KeyValue::Everybody => 0,
                KeyValue::Address(bits) => bits,
                KeyValue::Text(text) => compute_text_key(text),
            },
            #[cfg(feature = "redis")]
            remote: _is_remote.then(|| format_remote_name(value)),
        }
    }

    pub fn from_local(local: u128) -> Self {
        Self::new(KeyValue::Address(local), false)
    }

    /// An address, or `#` and a digest.
    pub fn format_label(&self) -> String {
        #[cfg(feature = "redis")]
        if let Some(name) = &self.remote {
            return name.split_once('-').map_or(String::new(), |(kind, rest)| {
                if kind == "ip" { rest.into() } else { format!("#{rest}") }
            });
        }
        match self.local {
            0 => String::new(),
            DIGEST_TAG.. => format!("#{:x}", self.local),
            bits => KeyValue::Address(bits).to_text(),
        }
    }

    /// The key whose label is this digest.
    pub fn parse_label(label: &str, is_remote: bool) -> Option<Self> {
        let digest = label
            .trim()
            .strip_prefix('#')
            .filter(|digest| digest.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        match (digest.len(), is_remote) {
            (32, false) => u128::from_str_radix(digest, 16).ok().map(Self::from_local),
            #[cfg(feature = "redis")]
            (64, true) => Some(Self {
                local: DIGEST_TAG,
                remote: Some(format!("key-{}", digest.to_lowercase()).into()),
            }),
            _ => None,
        }
    }
}
