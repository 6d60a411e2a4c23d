#![doc = include_str!("../../docs/http.md")]

#[cfg(feature = "actix")]
pub mod actix;
mod admission;
mod backend;
mod builder;
mod client_ip;
mod compile;
mod config;
mod decision;
mod fields;
mod head;
mod path_variants;
mod pattern;
mod rates;
mod refusal;
mod regexes;
#[cfg(feature = "redis")]
mod remote;
mod rule;
mod rule_set;
mod snapshot;
mod telemetry;
mod timer;
mod tower;
mod validation;

pub use admission::{ActualCost, Admission, RuleStatus};
pub use builder::Builder;
pub use config::Config;
pub use fields::Headers;
pub use head::RequestHead;
pub use refusal::Refusal;
pub use rule::{Key, Rule};
pub use rule_set::{Decision, RuleCounts, RuleSet};
pub use snapshot::RuleSetSnapshot;

pub use self::tower::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
