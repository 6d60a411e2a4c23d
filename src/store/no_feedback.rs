//! `feedback.rs` without `std`, where a store follows no server.

use super::{LockMode, PolicyLayout, ReadTime, Store};
use crate::algorithm::{Decision, QuotaStatus, Request};
use crate::outcome::Grant;
use crate::state::Retired;

pub struct ServerCell;

impl ServerCell {
    pub const fn new() -> Self {
        Self
    }

    pub fn is_set(&self) -> bool {
        false
    }

    pub fn get_ready_time(&self, _: u64) -> u64 {
        0
    }

    pub fn restrict_status(&self, status: QuotaStatus) -> QuotaStatus {
        status
    }

    pub fn forget_server(&self) {}
}

impl<P: PolicyLayout> Store<P> {
    pub(super) fn reserve_under_server(
        &self,
        request: Request,
        time: ReadTime,
    ) -> Result<Decision<Grant>, Retired> {
        self.reserve_after_pause(request, self.get_pause_end(), time)
    }

    pub(super) fn record_server_charge(
        &self,
        _: Option<&Grant>,
        _: i128,
        _: LockMode,
        _: ReadTime,
    ) -> bool {
        false
    }
}
