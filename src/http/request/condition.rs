//! What a request must have for a rule to apply. Where it is ambiguous, the rule applies.

use ::http::header::CONTENT_TYPE;
use ipnet::IpNet;

use super::client_ip::{contains_address, parse_network};
use super::field::{Field, RuleRequest};
use super::head::Extractor;
use crate::rate::text::get_excerpt;

pub enum Condition {
    /// Some value is one of these, in any letter case.
    Equals(Field, Vec<Vec<u8>>),
    InNetworks(Vec<IpNet>),
    Present(Field),
    /// There is no value, or a blank one.
    Absent(Field),
    Custom(Extractor<bool>),
}

fn equals_in_any_case(expected: &[u8], value: &[u8]) -> bool {
    let to_lowercase = |text| String::from_utf8_lossy(text).to_lowercase();
    expected.eq_ignore_ascii_case(value)
        || !expected.is_ascii() && to_lowercase(expected) == to_lowercase(value)
}

impl Condition {
    pub fn from_values(field: Field, values: &[&str]) -> Result<Self, String> {
        let parse = |text: &&str| {
            parse_network(text).ok_or_else(|| {
                format!(
                    "match: the ip {:?} is not an address or a network, such as 10.0.0.0/8",
                    get_excerpt(text)
                )
            })
        };
        if field == Field::Ip {
            return values.iter().map(parse).collect::<Result<_, _>>().map(Self::InNetworks);
        }
        if field == Field::Host
            && let Some(host) = values.iter().find(|host| host.contains(['*', '/']))
        {
            return Err(format!(
                "match: the host {:?} must be one name, with no scheme or wildcard",
                get_excerpt(host)
            ));
        }
        let values = values
            .iter()
            .map(|value| field.normalize_value(value.as_bytes().into()).into_owned())
            .collect();
        Ok(Self::Equals(field, values))
    }

    pub fn get_field(&self) -> Option<&Field> {
        match self {
            Self::Equals(field, _) | Self::Present(field) | Self::Absent(field) => Some(field),
            Self::InNetworks(_) | Self::Custom(_) => None,
        }
    }

    pub fn is_met(&self, request: RuleRequest<'_>) -> bool {
        let has_value = |field: &Field, accepts: &dyn Fn(&[u8]) -> bool| {
            let mut is_found = false;
            field.visit_values(request, |value| is_found |= accepts(&value));
            is_found
        };
        match self {
            Self::Equals(field, expected) => has_value(field, &|value| {
                let is_expected = |value: &[u8]| {
                    expected.iter().any(|other| equals_in_any_case(other, value.trim_ascii()))
                };
                let Field::Header(name) = field else { return is_expected(value) };
                // A proxy may join a header's lines with commas.
                let is_item_expected = |item: &[u8]| match name == CONTENT_TYPE {
                    true => item.split(|byte| *byte == b';').take(1).any(is_expected),
                    false => is_expected(item),
                };
                is_expected(value) || value.split(|byte| *byte == b',').any(is_item_expected)
            }),
            Self::InNetworks(networks) => {
                let client = request.resolver.find_client(request.head);
                client.is_none_or(|client| contains_address(networks, client.address))
            }
            Self::Present(field) => has_value(field, &|_| true),
            Self::Absent(field) => {
                !has_value(field, &|_| true) || has_value(field, &<[u8]>::is_empty)
            }
            Self::Custom(accepts) => accepts(request.head),
        }
    }
}
