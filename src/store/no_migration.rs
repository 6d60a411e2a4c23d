//! `migration.rs` without `std`, where a member has one generation for life.

use super::{Attempt, AttemptMode, Generation, ReadTime, SinglePolicy};
use crate::algorithm::Edit;
use crate::state::Retired;

pub struct Generations<P: SinglePolicy>(Generation<P>);

impl<P: SinglePolicy> Generations<P> {
    pub const fn new(generation: Generation<P>, _is_cacheable: bool) -> Self {
        Self(generation)
    }

    pub fn get_first(&self) -> &Generation<P> {
        &self.0
    }

    pub fn with_last_used<T>(&self, _: impl FnOnce(&Generation<P>) -> T) -> Option<T> {
        None
    }

    pub fn attempt_on_successor<T>(&self, _: u64, _: AttemptMode<P>, _: T) -> Attempt {
        Attempt::Retired
    }

    pub fn with_current<T>(&self, _: ReadTime, operation: impl FnOnce(&Generation<P>) -> T) -> T {
        operation(&self.0)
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
