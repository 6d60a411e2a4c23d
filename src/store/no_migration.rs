//! `migration.rs` without `std`, where a member has one generation for life.

use super::generation::{Generation, ReadTime, SinglePolicy};
use crate::algorithm::Edit;
use crate::state::Retired;

pub struct Generations<P: SinglePolicy> {
    pub first: Generation<P>,
}

impl<P: SinglePolicy> Generations<P> {
    pub const fn new(first: Generation<P>, _is_cacheable: bool) -> Self {
        Self { first }
    }

    pub fn with_cached<T>(&self, _: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        None
    }

    pub fn with_last_used<T>(&self, _: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        None
    }

    pub fn with_current<T>(&self, _: ReadTime, operation: impl FnOnce(&Generation<P>) -> T) -> T {
        operation(&self.first)
    }

    pub fn migrate_state(
        &self,
        _: Option<&P>,
        _: Edit,
        _: ReadTime,
    ) -> Result<(u64, u64), Retired> {
        Err(Retired)
    }
}
