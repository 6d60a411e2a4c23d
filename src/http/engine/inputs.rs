//! What decisions read of a request, for a framework whose types must be converted.

use std::collections::HashSet;
use std::sync::Arc;

use ::http::HeaderName;
use ::http::header::{COOKIE, HOST};

use super::rule::CompiledRule;
use crate::http::request::client_ip::ClientIpResolver;
use crate::http::request::field::Field;

pub struct Inputs {
    /// Whether a closure may read anything.
    pub has_closure: bool,
    pub headers: Vec<HeaderName>,
    pub has_attributes: bool,
}

impl Inputs {
    pub fn new(rules: &[Arc<CompiledRule>], resolver: &ClientIpResolver) -> Self {
        let fields = || rules.iter().flat_map(|rule| rule.iter_fields());
        let get_header = |field: &Field| match field {
            Field::Host => Some(HOST),
            Field::Cookie(_) => Some(COOKIE),
            Field::Header(name) => Some(name.clone()),
            _ => None,
        };
        let forwarding = resolver.has_proxies.then(|| resolver.header.clone());
        Self {
            has_closure: resolver.get_peer.is_some()
                || rules.iter().any(|rule| rule.source.has_closure()),
            headers: fields()
                .filter_map(get_header)
                .chain(forwarding)
                .collect::<HashSet<_>>()
                .into_iter()
                .collect(),
            has_attributes: fields().any(|field| matches!(field, Field::Attribute(_))),
        }
    }
}
