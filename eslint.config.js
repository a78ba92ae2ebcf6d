import js from "@eslint/js";
import globals from "globals";

const WRITES_MARKUP = "/^(innerHTML|outerHTML|insertAdjacentHTML|dangerouslySetInnerHTML)$/";
const TEXT_STAYS_TEXT = "Users' text must stay text: put it in an html`` template as a value.";

export default [
  { ignores: ["raytrain/server/page/vendor/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      // These keep the code at one statement to a line.
      curly: "error",
      "no-multi-assign": "error",
      "no-nested-ternary": "error",
      "no-return-assign": ["error", "always"],
      "no-sequences": ["error", { allowInParentheses: false }],
      "no-unused-expressions": "error",
      "one-var": ["error", "never"],

      eqeqeq: ["error", "smart"],
      "no-shadow": "error",
      "prefer-const": "error",
      "no-restricted-syntax": [
        "error",
        { selector: `Identifier[name=${WRITES_MARKUP}]`, message: TEXT_STAYS_TEXT },
        { selector: "TemplateElement[value.raw=/innerHTML/i]", message: TEXT_STAYS_TEXT },
      ],
    },
  },
];
