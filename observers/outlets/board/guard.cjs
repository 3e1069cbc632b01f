// Loaded before Omniboard, which listens on every interface, and takes a password only on its command line.
// Here it gets the board's socket, and sees no request but the owner's.
const crypto = require("crypto");
const http = require("http");
const net = require("net");

const REFUSAL = "This board is private. Open the address that `milepost board` printed, with its token.\n";
const token = process.env.OMNIBOARD_TOKEN;
const socket = Number(process.env.OMNIBOARD_SOCKET);

const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (...options) {
  return listen.call(this, { fd: socket }, ...options.filter((one) => typeof one === "function"));
};

// Omniboard allows every origin, so any site open in the owner's browser could read and delete runs.
const setHeader = http.ServerResponse.prototype.setHeader;
http.ServerResponse.prototype.setHeader = function (name, value) {
  return /^access-control-/i.test(name) ? this : setHeader.call(this, name, value);
};

// A server with no listener for "upgrade", as Omniboard's is, treats a websocket's handshake as a request too.
const emit = http.Server.prototype.emit;
http.Server.prototype.emit = function (event, ...details) {
  if (event === "request" && !admit(...details)) return true;
  return emit.call(this, event, ...details);
};

// Whether Omniboard may answer. If not, the request has been answered here.
function admit(request, response) {
  const { host = "", origin, cookie = "", accept = "" } = request.headers;
  const given = takeToken(request);
  const hasToken = given !== null && isToken(given);
  const hasCookie = cookie.split(";").some((pair) => isToken(pair.slice(pair.indexOf("=") + 1).trim()));
  // To SameSite, another user's page on another port is the same site, so its requests come with the cookie.
  const isForeign = origin !== undefined && origin.split("://")[1] !== host;
  if (isForeign || !(hasToken || hasCookie)) {
    response.writeHead(403, { "Content-Type": "text/plain", Connection: "close" }).end(REFUSAL);
    return false;
  }
  response.setHeader("Cross-Origin-Resource-Policy", "same-origin");
  response.setHeader("X-Frame-Options", "SAMEORIGIN");
  if (!hasToken) return true;

  // All ports of a host share their cookies, so each is named for the port as the browser sees it, past any tunnel.
  // Strict would withhold it after the redirect, if the address was clicked in a web terminal.
  const port = /\d*$/.exec(host)[0];
  response.setHeader("Set-Cookie", `milepost-board-${port}=${token}; Path=/; HttpOnly; SameSite=Lax`);
  if (!accept.includes("text/html")) return true; // A script, which may keep no cookies.
  response.writeHead(303, { Location: request.url }).end(); // The token leaves the address bar, and screenshots.
  return false;
}

// Removes it from the address, since Omniboard logs addresses.
function takeToken(request) {
  const [path, ...rest] = request.url.split("?");
  const query = new URLSearchParams(rest.join("?"));
  const given = query.get("token");
  if (given !== null) {
    query.delete("token");
    request.url = query.toString() ? `${path}?${query}` : path;
  }
  return given;
}

function isToken(text) {
  // The comparison in constant time needs equal lengths.
  const digest = (one) => crypto.createHash("sha256").update(one).digest();
  return crypto.timingSafeEqual(digest(text), digest(token));
}
