//! Reference models, which the seeded tests and the fuzz targets drive.

pub mod bucket;
pub mod coarse_clock;
#[cfg(feature = "keyed")]
pub mod keys;
pub mod operations;
#[cfg(feature = "keyed")]
pub mod plans;
mod warm_up;
mod window;
