//! Reference models, which the seeded tests and the fuzz targets drive.

#[cfg(feature = "keyed")]
pub mod keys;
pub mod operations;
mod warm_up;
mod window;
