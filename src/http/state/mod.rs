//! What a rule keeps between requests and across reloads.

pub mod backend;
pub mod rates;
#[cfg(feature = "redis")]
pub mod remote;
pub mod timer;
