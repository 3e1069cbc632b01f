// Loaded before Omniboard, which has no password, listens on every interface, and has no option to say otherwise.
const http = require("http");
const net = require("net");

const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ...rest) {
  // Omniboard would move to the next port, and the address that was printed would be somebody else's.
  this.prependOnceListener("error", (error) => {
    console.error(error.message);
    process.exit(1);
  });
  return listen.call(this, Number(port), "127.0.0.1", ...rest.filter((one) => typeof one === "function"));
};

// Omniboard also allows every origin, so any site open in the user's browser could read and delete runs.
const setHeader = http.ServerResponse.prototype.setHeader;
http.ServerResponse.prototype.setHeader = function (name, value) {
  return /^access-control-/i.test(name) ? this : setHeader.call(this, name, value);
};
