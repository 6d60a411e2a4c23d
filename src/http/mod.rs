#![doc = include_str!("../../docs/http.md")]

#[cfg(feature = "actix")]
pub mod actix;
mod engine;
mod paths;
mod request;
mod response;
mod settings;
mod state;
mod tower;

pub use engine::admission::{Admission, RuleStatus};
pub use engine::rule_set::{Decision, RuleCounts, RuleSet};
pub use engine::snapshot::RuleSetSnapshot;
pub use request::attributes::Attributes;
pub use request::head::RequestHead;
pub use response::cost::{ActualCost, StreamedCost};
pub use response::fields::Headers;
pub use response::refusal::Refusal;
pub use settings::builder::Builder;
pub use settings::config::Config;
pub use settings::rule::{Key, Rule};

pub use self::tower::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
