//! Logging the feed's connection in, by the methods and with the TLS settings that reads have.

use mysql_common::collations::CollationId;
use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use sqlx::mysql::MySqlSslMode;

use super::packets::{EOF, OK, Packets, serialize};
use crate::fatal;
use crate::origin::Error;
use crate::origin::mysql::address::Address;
use crate::origin::mysql::fault::{Failure, LOGIN_FIX};

const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_PROTOCOL_41
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA);
const LARGEST_PACKET: u32 = 1 << 30;
const NONCE_LEN: usize = 20;
const SHA256_PASSWORD: &[u8] = b"sha256_password";

const SWITCH_METHOD: u8 = EOF;
const MORE_DATA: u8 = 1;
/// What `caching_sha2_password` answers to a hash: whether it had the password cached.
const HASH_ACCEPTED: u8 = 3;
const PASSWORD_NEEDED: u8 = 4;
/// How each method asks for the server's RSA key.
const SHA256_KEY_REQUEST: u8 = 1;
const CACHING_SHA2_KEY_REQUEST: u8 = 2;

pub async fn log_in(address: &Address) -> Result<Packets, Failure> {
    let mut packets = Packets::connect(address).await?;
    let greeting = packets.read().await?;
    let greeting: HandshakePacket = ParseBuf(&greeting).parse(()).map_err(|_| packets.garbled())?;
    let mut capabilities = CAPABILITIES & greeting.capabilities();

    let offers_tls = greeting.capabilities().contains(CapabilityFlags::CLIENT_SSL);
    let tls = address.tls_config().map_err(|error| Failure::tls(format!("{error:#}"), address))?;
    match tls {
        Some(config) if offers_tls => {
            capabilities |= CapabilityFlags::CLIENT_SSL;
            let request =
                SslRequest::new(capabilities, LARGEST_PACKET, CollationId::UTF8MB4_GENERAL_CI as u8);
            packets.write(&serialize(&request)).await?;
            packets = packets.start_tls(config).await?;
        }
        Some(_) if !matches!(address.ssl_mode, MySqlSslMode::Preferred) => {
            return Err(Failure::tls("the server does not support TLS", address));
        }
        _ => {}
    }

    let mut login = Login {
        password: address.password.as_deref().unwrap_or_default(),
        is_encrypted: capabilities.contains(CapabilityFlags::CLIENT_SSL),
        nonce: greeting.nonce(),
    };
    // The greeting's method is only the server's default. If the user has another, the server says so.
    let method = greeting.auth_plugin().filter(|method| *method == AuthPlugin::CachingSha2Password);
    let method = method.unwrap_or(AuthPlugin::MysqlNativePassword);
    let response = HandshakeResponse::new(
        Some(login.first_answer(&method)?),
        greeting.server_version_parsed().unwrap_or_default().max((5, 5, 3)),
        Some(address.user.as_bytes()),
        None::<&[u8]>,
        Some(method),
        capabilities,
        None,
        LARGEST_PACKET,
    );
    packets.write(&serialize(&response)).await?;
    loop {
        let packet = packets.read().await?;
        let answer = match &packet[..] {
            [OK, ..] => return Ok(packets),
            [SWITCH_METHOD, ..] => {
                let switch: AuthSwitchRequest = ParseBuf(&packet).parse(()).map_err(|_| packets.garbled())?;
                login.nonce = switch.plugin_data().into();
                login.first_answer(&switch.auth_plugin())?
            }
            [MORE_DATA, HASH_ACCEPTED] => continue,
            [MORE_DATA, PASSWORD_NEEDED] => login.password_or_request(CACHING_SHA2_KEY_REQUEST),
            [MORE_DATA, key @ ..] => login.encrypted_password(key).ok_or_else(|| packets.garbled())?,
            _ => return Err(packets.garbled()),
        };
        packets.write(&answer).await?;
    }
}

struct Login<'a> {
    password: &'a str,
    is_encrypted: bool,
    nonce: Vec<u8>,
}

impl Login<'_> {
    fn nonce(&self) -> &[u8] {
        self.nonce.get(..NONCE_LEN).unwrap_or(&self.nonce)
    }

    fn first_answer(&self, method: &AuthPlugin<'_>) -> Result<Vec<u8>, Error> {
        match method {
            AuthPlugin::MysqlNativePassword | AuthPlugin::CachingSha2Password => Ok(method
                .gen_data(Some(self.password), self.nonce())
                .map(|hash| hash.to_vec())
                .unwrap_or_default()),
            _ if method.as_bytes() == SHA256_PASSWORD => Ok(self.password_or_request(SHA256_KEY_REQUEST)),
            _ => {
                let method = method.as_bytes().escape_ascii();
                Err(Error::mistake(format!("the server asks for the login method {method}; {LOGIN_FIX}")))
            }
        }
    }

    /// The password itself goes only over TLS. Otherwise it is encrypted with a key that is asked for first.
    fn password_or_request(&self, key_request: u8) -> Vec<u8> {
        if self.is_encrypted || self.password.is_empty() {
            self.password.bytes().chain([0]).collect()
        } else {
            vec![key_request]
        }
    }

    fn encrypted_password(&self, key: &[u8]) -> Option<Vec<u8>> {
        let masked = self.password.bytes().chain([0]).zip(self.nonce().iter().cycle());
        let masked: Vec<u8> = masked.map(|(byte, mask)| byte ^ mask).collect();
        fatal::contain(|| mysql_common::crypto::encrypt(&masked, key))
    }
}
