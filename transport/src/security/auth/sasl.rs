//! The tokens of SASL DIGEST-MD5 (RFC 2831), with the fixed names that Spark uses.
//!
//! ```text
//! client ── (empty) ──▶ server ── nonce ──▶ client ── cnonce, proof ──▶ server ── proof ──▶ client
//! ```

use std::collections::HashMap;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use zeroize::Zeroizing;

use crate::protocol::{DecodeError, FieldReader, PutFields};
use crate::security::secret::Secret;

/// The first byte of a client's message.
pub(super) const TAG: u8 = 0xEA;

/// The Base64 of `sparkSaslUser`.
const USER: &str = "c3BhcmtTYXNsVXNlcg==";
const REALM: &str = "default";
const DIGEST_URI: &str = "null/default";
const NONCE_COUNT: &str = "00000001";
const MAX_TOKEN_LEN: usize = 4096;

/// Why a token was rejected.
#[derive(Debug, thiserror::Error)]
pub(super) enum SaslError {
    #[error("malformed SASL token: {0}")]
    Malformed(&'static str),
    #[error("the SASL token has no {0}")]
    Missing(&'static str),
    #[error(
        "the peer requires SASL encryption, which is not supported; \
         use spark.network.crypto.enabled or spark.ssl.rpc.enabled"
    )]
    EncryptionRequired,
    #[error("the SASL response has the nonce of another challenge: it was replayed")]
    Replayed,
    #[error("wrong secret")]
    WrongSecret,
}

/// Encodes the body of a client's RPC.
pub(super) fn encode_request(app_id: &str, token: &str) -> Vec<u8> {
    let mut body = vec![TAG];
    body.put_str(app_id);
    body.put_str(token);
    body
}

/// Decodes the body of a client's RPC into the application id and the token.
pub(super) fn decode_request(body: &[u8]) -> Result<(&str, &[u8]), DecodeError> {
    let mut fields = FieldReader::new(body);
    if fields.u8()? != TAG {
        return Err(DecodeError::Invalid("expected a SASL message"));
    }
    let app_id = fields.str()?;
    let token = fields.bytes()?;
    fields.finish()?;
    Ok((app_id, token))
}

/// The server's state in one SASL exchange.
pub(super) struct Challenge {
    nonce: String,
}

impl Challenge {
    pub(super) fn new(random: [u8; 30]) -> Self {
        Self { nonce: BASE64_STANDARD.encode(random) }
    }

    pub(super) fn to_token(&self) -> String {
        format!(r#"realm="{REALM}",nonce="{}",qop="auth",charset=utf-8,algorithm=md5-sess"#, self.nonce)
    }

    /// Verifies the client's `response` token, and returns the token with the server's own proof.
    pub(super) fn verify(&self, response: &[u8], secret: &Secret) -> Result<String, SaslError> {
        let response = Directives::parse(response)?;
        if response.get("nonce")? != self.nonce {
            return Err(SaslError::Replayed);
        }
        if response.get("qop").is_ok_and(|qop| qop != "auth") {
            return Err(SaslError::EncryptionRequired);
        }
        // The user, the realm and the URI need no separate check: they are inputs of the proof.
        let proofs = Proofs::new(secret, &self.nonce, response.get("cnonce")?);
        verify_proof(&proofs.client, response.get("response")?)?;
        Ok(format!("rspauth={}", proofs.server))
    }
}

/// The client's state in one SASL exchange.
pub(super) struct Response {
    pub(super) token: String,
    server_proof: String,
}

impl Response {
    pub(super) fn new(challenge: &[u8], secret: &Secret, random: [u8; 30]) -> Result<Self, SaslError> {
        let challenge = Directives::parse(challenge)?;
        if !challenge.get("qop").unwrap_or("auth").split(',').any(|qop| qop.trim() == "auth") {
            return Err(SaslError::EncryptionRequired);
        }
        let nonce = challenge.get("nonce")?;
        let cnonce = BASE64_STANDARD.encode(random);
        let Proofs { client, server } = Proofs::new(secret, nonce, &cnonce);
        let nonce = nonce.replace('\\', r"\\").replace('"', r#"\""#);
        let token = format!(
            "charset=utf-8,username=\"{USER}\",realm=\"{REALM}\",nonce=\"{nonce}\",nc={NONCE_COUNT},\
             cnonce=\"{cnonce}\",digest-uri=\"{DIGEST_URI}\",maxbuf=65536,response={client},qop=auth"
        );
        Ok(Self { token, server_proof: server })
    }

    /// Verifies the server's proof in `reply`.
    pub(super) fn verify(&self, reply: &[u8]) -> Result<(), SaslError> {
        verify_proof(&self.server_proof, Directives::parse(reply)?.get("rspauth")?)
    }
}

/// The digests with which each side proves that it has the secret.
struct Proofs {
    client: String,
    server: String,
}

impl Proofs {
    fn new(secret: &Secret, nonce: &str, cnonce: &str) -> Self {
        // Spark's Base64 encoder inserts a line feed every 76 characters, and these are part of the password.
        let encoded = Zeroizing::new(BASE64_STANDARD.encode(secret.expose()));
        let password = Zeroizing::new(encoded.as_bytes().chunks(76).collect::<Vec<_>>().join(&b'\n'));
        let login = Md5::new_with_prefix(format!("{USER}:{REALM}:")).chain_update(&*password).finalize();
        let session =
            hex::encode(Md5::new_with_prefix(login).chain_update(format!(":{nonce}:{cnonce}")).finalize());
        let compute_proof = |method: &str| {
            let request = hex::encode(Md5::digest(format!("{method}:{DIGEST_URI}")));
            hex::encode(Md5::digest(format!("{session}:{nonce}:{NONCE_COUNT}:{cnonce}:auth:{request}")))
        };
        Self { client: compute_proof("AUTHENTICATE"), server: compute_proof("") }
    }
}

fn verify_proof(expected: &str, actual: &str) -> Result<(), SaslError> {
    verify_slices_are_equal(expected.as_bytes(), actual.as_bytes()).or(Err(SaslError::WrongSecret))
}

/// A token's comma-separated `name=value` and `name="value"` pairs.
struct Directives(HashMap<String, String>);

impl Directives {
    fn parse(token: &[u8]) -> Result<Self, SaslError> {
        if token.len() > MAX_TOKEN_LEN {
            return Err(SaslError::Malformed("it is longer than 4096 bytes"));
        }
        let mut rest = str::from_utf8(token).or(Err(SaslError::Malformed("it is not UTF-8")))?;
        let mut directives = HashMap::new();
        loop {
            rest = rest.trim_start_matches(|c: char| c == ',' || c.is_ascii_whitespace());
            if rest.is_empty() {
                return Ok(Self(directives));
            }
            let (name, tail) =
                rest.split_once('=').ok_or(SaslError::Malformed("a directive has no value"))?;
            let value;
            (value, rest) = split_value(tail.trim_ascii_start())?;
            let name = name.trim_ascii_end().to_ascii_lowercase();
            // A server may offer several realms.
            let may_repeat = name == "realm";
            if directives.insert(name, value).is_some() && !may_repeat {
                return Err(SaslError::Malformed("a directive is repeated"));
            }
        }
    }

    fn get(&self, name: &'static str) -> Result<&str, SaslError> {
        self.0.get(name).map(String::as_str).ok_or(SaslError::Missing(name))
    }
}

/// Splits `text` into its leading value, unquoted, and the remainder.
fn split_value(text: &str) -> Result<(String, &str), SaslError> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return Ok((value.trim_ascii_end().to_owned(), rest));
    };
    let mut value = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => return Ok((value, characters.as_str())),
            '\\' => value.extend(characters.next()),
            _ => value.push(character),
        }
    }
    Err(SaslError::Malformed("a quoted value is not terminated"))
}
