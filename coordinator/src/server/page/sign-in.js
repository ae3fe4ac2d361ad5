// The script of the page that the operator's link opens. It keeps the token that `sign_in.rs` has put
// in that page, and then goes on to the status page.

import { keepToken } from "./api.js";

const { token } = document.documentElement.dataset;
if (token) keepToken(decodeURIComponent(token));
// A relative address would inherit the link's user name, and so would still hold the token.
location.replace(new URL("..", location.origin + location.pathname));
