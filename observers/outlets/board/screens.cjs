// Loaded before Omniboard, to add page.js to the page that it serves. Its own files stay as they are.
const fs = require("fs");
const path = require("path");
const { createRequire } = require("module");

const { response } = createRequire(process.argv[1])("express");
const script = fs.readFileSync(path.join(__dirname, "page.js"), "utf8");

const sendFile = response.sendFile;
response.sendFile = function (file, ...options) {
  if (path.basename(file) !== "index.html") return sendFile.call(this, file, ...options);
  const page = fs.readFileSync(file, "utf8");
  return this.type("html").send(page.replace("</body>", () => `<script>{${script}}</script></body>`));
};
