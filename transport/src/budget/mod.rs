//! A server's memory budget, shared fairly between applications.
//!
//! The budget has two pools, so that memory which only a response can free never delays that response:
//!
//! | Pool | Holds | Under pressure |
//! | --- | --- | --- |
//! | Requests | Received requests, and the handler's state such as open streams | A body is not read until it fits |
//! | Buffers | Read and write buffers, and queued responses | Buffers shrink, then no response is started |
//!
//! An application may use as much of a pool as it leaves free: a half if it is the only one, a third each for
//! two, and so on. So memory is always left for the next application.
//!
//! The name of an unauthenticated application is only a claim, and an incomplete request has none. Two more
//! rules protect such a service. Each connection has a small allowance outside the budget, so small requests
//! never wait. And a connection that holds memory without progress is closed when others wait for it.

mod account;
mod pool;

pub use self::account::MemoryCharge;
pub(crate) use self::account::{CONNECTION_ALLOWANCE, MemoryAccount, MemoryBudget};
pub(crate) use self::pool::PoolKind;
