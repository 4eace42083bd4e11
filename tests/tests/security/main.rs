//! Authentication, encryption, and isolation between applications.

mod calls;
mod ciphers;
mod fuzz;
mod handshakes;
mod recorded;
mod service;
mod settings;
mod support;
mod tenants;
mod tls;
