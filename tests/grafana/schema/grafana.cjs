// @grafana/data expects a browser.
globalThis.navigator ??= { languages: ["en"] };
module.exports = require("@grafana/data");
